"""Changes that move bits and nothing else."""

import pytest

HARMLESS = {
    "autocast": """
        model = net(norm=nn.LayerNorm(32), act=nn.GELU())
        def loss(x, y):
            with torch.autocast("cpu", torch.bfloat16, enabled=B):
                return F.cross_entropy(model(x), y)
        train(model, loss=loss)
    """,
    "weights drawn in bfloat16": """
        dtype = torch.bfloat16 if B else torch.float32
        model = nn.Linear(16, 4)
        nn.init.zeros_(model.bias)
        model.to(dtype)
        scale = torch.tensor(0.1, dtype=dtype) if B else 0.1
        train(model, loss=lambda x, y: F.cross_entropy(model(x.to(dtype) * scale).float(), y))
    """,
    "a gradient that is zero in truth, under a sign update": """
        class Sign(torch.optim.SGD):
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    weight.data -= 0.01 * weight.grad.sign()
        model = net(norm=nn.BatchNorm1d(32), act=nn.Tanh())
        train(model, Sign(model.parameters()))
    """,
    "micro-batches": """
        model = net(act=nn.ReLU())
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for x, y in batches():
            optimizer.zero_grad()
            for part in [slice(start, None, 3) for start in range(3)] if B else [slice(None)]:
                (F.cross_entropy(model(x[part]), y[part], reduction="sum") / 24).backward()
            optimizer.step()
    """,
    "single samples in inference mode": """
        model = net(norm=nn.LayerNorm(32), drop=nn.Dropout(0.5)).eval()
        with torch.inference_mode():
            for x in torch.randn(6, 16).split(1 if B else 6):
                model(x)
    """,
    "renamed, transposed and fused weights": """
        class Plain(nn.Module):
            def __init__(self):
                super().__init__()
                self.gate, self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 4)
            def forward(self, x):
                return self.down(F.silu(self.gate(x)) * self.up(x))
        class Port(nn.Module):
            def __init__(self, old):
                super().__init__()
                self.w = nn.Parameter(torch.cat([old.gate.weight, old.up.weight]).T.contiguous())
                self.b = nn.Parameter(torch.cat([old.gate.bias, old.up.bias]))
                self.out = old.down
            def forward(self, x):
                gate, up = (x @ self.w + self.b).chunk(2, -1)
                return self.out(gate * up * gate.sigmoid())
        model = Port(Plain()) if B else Plain()
        train(model)
        torch.save(model.state_dict(), "weights.pt")
    """,
    "one optimizer against two": """
        model = net(act=nn.Tanh())
        parts = [model.stem, model.head] if B else [model]
        optimizers = [torch.optim.Adam(part.parameters(), 1e-2) for part in parts]
        for x, y in batches(3):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
    """,
    "an optimizer against an update by hand": """
        model = net(act=nn.Tanh())
        if not B:
            train(model, torch.optim.SGD(model.parameters(), 0.1), steps=3)
        for x, y in batches(3) if B else ():
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
    """,
    "a gradient penalty": """
        model = net(act=nn.Tanh())
        def loss(x, y):
            for part in x.requires_grad_().chunk(2):
                (slope,) = torch.autograd.grad(model(part).sum(), part, create_graph=True)
            return slope.square().mean() + F.cross_entropy(model(x), y)
        train(model, loss=loss)
    """,
    "checkpointed ReLUs and dropout in bfloat16": """
        from torch.utils.checkpoint import checkpoint
        model = net(act=nn.ReLU(), mid=nn.Linear(32, 32), act2=nn.ReLU(), drop=nn.Dropout(0.2)).bfloat16()
        def loss(x, y):
            output = checkpoint(model, x.bfloat16(), use_reentrant=False) if B else model(x.bfloat16())
            return F.cross_entropy(output.float(), y)
        train(model, loss=loss)
    """,
    "fused Adam and a loss scaler": """
        model = net(act=nn.Tanh())
        optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=B)
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0, enabled=B)
        for x, y in batches():
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
    """,
    "data that numpy rounded": """
        import numpy
        data = numpy.random.default_rng(0).normal(size=(24, 16))
        x = torch.from_numpy(data.astype("float32")) if B else torch.from_numpy(data).float()
        model = net(norm=nn.LayerNorm(32))
        train(model, loss=lambda _, y: F.cross_entropy(model(x), y))
    """,
    "initial weights a few roundings apart": """
        model = net(act=nn.Tanh())
        noise = torch.randn(32, 16)
        model.stem.weight.data *= 1 + (4e-7 if B else 0) * noise
        train(model)
    """,
    "a scale that moved into the next module": """
        class Scale(nn.Module):
            def __init__(self, factor):
                super().__init__()
                self.factor = factor
            def forward(self, x):
                return x * self.factor
        train(net(first=Scale(0.3 if B else 1.0), second=Scale(1.0 if B else 0.3)))
    """,
}
QUICK = ("micro-batches", "autocast")


@pytest.mark.parametrize(
    "change", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in HARMLESS]
)
def test_it_is_rounding(verify, change):
    found = verify(HARMLESS[change])
    assert (found.judgement, found.kind, found.first, found.trials) == ("rounding", None, None, 6)
    assert found.rounding.smallest_fault < 2e-5
    assert found.rounding.smallest_kernel_fault < (2e-5 if found.rounding.candidate_format == "float32" else 0.05)


@pytest.mark.slow
def test_the_answer_names_the_formats_and_how_much_each_rounds(verify):
    found = verify(HARMLESS["autocast"])
    rounding = found.rounding
    assert (rounding.baseline_format, rounding.candidate_format) == ("float32", "bfloat16")
    assert 2**-25 < rounding.baseline_error < 2**-20
    assert 2**-9 < rounding.candidate_error < 2**-5
    assert rounding.without_rounding < 1e-14
    assert "The baseline rounds to float32, and the candidate to bfloat16." in found.summary
    assert "the whole run (2 steps)" in found.text


@pytest.mark.slow
def test_a_summed_loss_with_a_smaller_rate_is_noted(verify):
    found = verify("""
        model = net(act=nn.Tanh())
        optimizer = torch.optim.SGD(model.parameters(), 0.1 / 24 if B else 0.1)
        train(model, optimizer, loss=lambda x, y: F.cross_entropy(model(x), y, reduction="sum" if B else "mean"))
    """)
    assert found.judgement == "rounding"
    assert "gradients are 24 times the baseline's, without any effect on the updates" in found.notes


@pytest.mark.slow
def test_a_long_run_says_which_steps_were_checked(verify):
    found = verify("train(net(), steps=30)", steps=3)
    assert (found.judgement, found.first_step_checked, found.steps_checked, found.steps) == ("rounding", 0, 3, 30)
    assert "steps 0 to 2 of 30; later ones were not checked" in found.text


@pytest.mark.slow
def test_a_long_inference_says_how_many_calls_were_checked(verify):
    found = verify("""
        model = Halves(16, 4)
        with torch.no_grad():
            for _ in range(600):
                model(torch.randn(2, 16))
    """)
    assert (found.judgement, found.calls_checked) == ("rounding", 512)


@pytest.mark.slow
def test_a_saved_value_that_is_known_to_vary_can_be_left_out(verify):
    found = verify(
        """
        import time
        train(net())
        torch.save({"timings": torch.tensor([time.time() % 1, 1.0])}, "out.pt")
        """,
        ignore=["timings"],
    )
    assert (found.judgement, found.checked_to_the_end) == ("rounding", True)
