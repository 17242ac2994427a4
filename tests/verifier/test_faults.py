"""Faults. In each, a harmless change comes first, so the first differing bit is not the fault."""

import pytest

slow = pytest.mark.slow


def place(found):
    assert found.judgement == "beyond_rounding"
    return found.kind, found.first.step, found.first.phase, found.first.site


def test_a_wrong_epsilon_shows_under_a_thousand_times_larger_rounding(verify):
    found = verify("""
        model = net(norm=nn.LayerNorm(32, eps=1e-6 if B else 1e-5)).bfloat16()
        train(model, loss=lambda x, y: F.cross_entropy(model(x.bfloat16()).float(), y))
    """)
    assert place(found) == ("mathematics", 0, "forward", "norm")
    assert 5e-6 < found.first.relative_error < 5e-5  # 9e-6 over twice a variance of about 0.3
    assert "eps=1e-06" in found.first.candidate.module
    assert "eps=1e-05" in found.first.baseline.module
    assert found.first.candidate.source.startswith("train.py:")
    assert "nn.LayerNorm(32" in found.first.candidate.code


def test_an_unstable_formula_loses_precision(verify):
    found = verify("""
        class Scale(nn.Module):
            def forward(self, x):
                x = x + 300
                mean = x.mean(-1, keepdim=True)
                variance = (x * x).mean(-1, keepdim=True) - mean**2 if B else (x - mean).square().mean(-1, keepdim=True)
                return (x - mean) / variance.sqrt()
        train(net(scale=Scale()))
    """)
    assert place(found) == ("precision", 0, "forward", "scale")
    assert found.first.side == "candidate"
    assert found.first.candidate.code == "def forward(self, x):"


@slow
def test_a_hidden_cast_in_the_baseline_is_the_baselines(verify):
    found = verify("""
        class Act(nn.Module):
            def forward(self, x):
                return x.tanh() if B else x.bfloat16().tanh().float()
        train(net(act=Act()))
    """)
    assert (*place(found), found.first.side) == ("precision", 0, "forward", "act", "baseline")


@slow
def test_a_kernel_that_float64_does_not_take(verify):
    found = verify("""
        class Act(nn.Module):
            calls = 0
            def forward(self, x):
                self.calls += 1
                is_fast = B and torch.backends.mkldnn.enabled and self.calls > 2
                return x.tanh() * (1.001 if is_fast else 1)
        train(net(act=Act()), steps=4)
    """)
    assert place(found) == ("precision", 2, "forward", "act")
    assert found.first.relative_error == pytest.approx(1e-3, rel=0.01)


@slow
def test_accumulation_without_the_division_is_given_its_factor(verify):
    found = verify("""
        model = net(act=nn.Tanh())
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for x, y in batches():
            optimizer.zero_grad()
            for part_x, part_y in zip(x.chunk(2 if B else 1), y.chunk(2 if B else 1)):
                F.cross_entropy(model(part_x), part_y).backward()
            optimizer.step()
    """)
    assert place(found) == ("mathematics", 0, "loss", "loss")
    assert "gradients are 2.000 times the baseline's" in found.text


@slow
def test_clipping_does_not_hide_that_the_loss_was_doubled(verify):
    found = verify("""
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in batches():
            optimizer.zero_grad()
            (F.cross_entropy(model(x), y) * (2 if B else 1)).backward()
            norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()]) / (2 if B else 1)
            nn.utils.clip_grad_norm_(model.parameters(), 1.2 * norm)
            optimizer.step()
    """)
    assert place(found) == ("mathematics", 0, "loss", "loss")
    assert "losses are 2.000 times the baseline's" in found.text


@slow
def test_a_schedule_that_parts_after_the_default_steps_is_reached(verify):
    found = verify("""
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 14 if B else 15, 0.5)
        train(model, optimizer, steps=30, after=lambda step: schedule.step())
    """)
    assert place(found) == ("mathematics", 14, "parameter", "stem.weight")
    assert (found.first.factor, found.first.factor_of) == (pytest.approx(0.5), "updates")


@slow
def test_a_wrong_backward_names_the_modules_that_it_came_through(verify):
    found = verify("""
        class Act(nn.Module):
            def forward(self, x):
                return x * (x.sigmoid().detach() if B else x.sigmoid())
        train(net(mid=nn.Linear(32, 32), act=Act()))
    """)
    assert place(found) == ("mathematics", 0, "gradient", "mid.bias")
    assert found.first.between == ["act"]


@slow
def test_code_between_two_modules_is_named_with_the_line_of_the_call(verify):
    found = verify("""
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.out = nn.Linear(32, 32)
            def forward(self, x):
                return self.out(F.gelu(x, approximate="tanh" if B else "none"))
        train(net(block=Block()))
    """)
    assert place(found) == ("mathematics", 0, "argument", "block.out")
    assert (found.first.inside, found.first.candidate.code[:22]) == ("block", "return self.out(F.gelu")


@slow
def test_a_difference_that_is_made_good_is_not_the_place(verify):
    found = verify("""
        class Times(nn.Module):
            def __init__(self, factor):
                super().__init__()
                self.factor = factor
            def forward(self, x):
                return x * self.factor
        class Both(nn.Sequential):
            pass
        train(net(both=Both(Times(2 if B else 3), Times(3 if B else 2)), act=nn.LeakyReLU(0.02 if B else 0.01)))
    """)
    assert place(found) == ("mathematics", 0, "forward", "act")


@slow
def test_an_average_that_is_never_called(verify):
    found = verify("""
        def main():
            model = net()
            average = copy.deepcopy(model)
            def update(step):
                for slow, fast in zip(average.parameters(), model.parameters()):
                    slow.data.lerp_(fast.data, 0.1 if B else 0.01)
            train(model, steps=20, after=update)
        main()
    """)
    assert place(found) == ("mathematics", 0, "final", "Sequential.stem.weight (never called)")


@slow
def test_weights_that_change_after_the_last_step(verify):
    found = verify("""
        model = net()
        train(model)
        model.head.weight.data.clamp_(-0.1 if B else -1, 1)
    """)
    assert place(found)[2:] == ("final", "Sequential.head.weight")


@slow
def test_an_output_in_the_wrong_order(verify):
    found = verify("""
        class Model(Halves):
            def forward(self, x):
                y = super().forward(x)
                return y.T.reshape(y.shape) if B else y
        with torch.no_grad():
            Model(16, 8)(torch.randn(4, 16))
    """)
    assert place(found) == ("mathematics", 0, "forward", "(model)")


@slow
def test_predictions_that_are_saved_in_the_wrong_order(verify):
    found = verify("""
        model, x = net(), torch.randn(8, 16)
        with torch.no_grad():
            torch.save(torch.cat([model(part) for part in ((x[::2], x[1::2]) if B else x.chunk(2))]), "out.pt")
    """)
    assert place(found) == ("mathematics", 0, "saved", "out.pt")


@slow
def test_pooling_after_the_last_module_that_ends_in_a_text_file(verify):
    found = verify("""
        with torch.no_grad():
            states = net()(torch.randn(5, 6, 16))
        print(states[:, : 6 if B else 4].mean(1).tolist(), file=open("pooled.txt", "w"))
    """)
    assert place(found)[:3] == ("mathematics", 0, "exported")
    assert ".tolist()" in found.first.candidate.code


@slow
def test_a_divergence_at_a_late_step_is_checked_from_there(verify):
    found = verify("""
        model = nn.Sequential(nn.Linear(16, 32), nn.LeakyReLU(0.01), nn.Linear(32, 4))
        def later(step):
            if B and step == 49:
                model[1].negative_slope = 0.0101
        train(model, steps=70, after=later)
    """)
    assert place(found) == ("mathematics", 50, "forward", "1")
    assert found.first_step_checked == 50


@slow
def test_a_mapping_pairs_what_neither_name_nor_value_nor_order_can(verify):
    script = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                for name in ("spare", "port") if B else ("act",):
                    self.add_module(name, nn.Softsign() if name == "port" else nn.Sigmoid())
                self.stem, self.head = Halves(16, 32), nn.Linear(32, 4)
            def forward(self, x):
                x = self.stem(x)
                if B:
                    self.spare(-x)
                return self.head(self.port(x) if B else self.act(x))
        train(Model())
    """
    found = verify(script, renames={"act": "port", "absent": "x"})
    assert (found.first.site, found.first.baseline.site) == ("port", "act")
    assert found.notes == ["--map absent=x changes nothing: the baseline has no module or weight absent"]
