"""Where the reruns cannot show that it is rounding, the answer must not say so."""

import pytest

pytestmark = pytest.mark.slow

CHAOS = """
    class Chaos(nn.Module):
        def forward(self, x):
            x = x.sigmoid()
            for _ in range({times}):
                x = {update}
            return x
    with torch.no_grad():
        net(chaos=Chaos())(torch.randn(8, 16))
"""

DOUBTS = {
    "The baseline's rerun does not repeat its record": """
        torch.seed()
        train(net())
    """,
    "would be lost in the rounding that is left. Some work cannot be done in float64: code outside torch": """
        import ctypes
        class Kernel(nn.Module):
            def forward(self, x):
                result, output = (x * 1.5).tanh(), torch.empty_like(x)
                ctypes.memmove(output.data_ptr(), result.data_ptr(), result.nbytes)
                return output
        with torch.no_grad():
            net(kernel=Kernel()).bfloat16()(torch.randn(8, 16).bfloat16())
    """,
    "amplifies rounding so much": CHAOS.format(update="4 * (x - x * x) if B else 4 * x * (1 - x)", times=45),
    "so a wrong kernel would not stand out": CHAOS.format(update="4 * x * (1 - x)", times=25),
    "their learning rates have parted by step 90": """
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 90 if B else 95)
        train(model, optimizer, steps=100, after=lambda step: schedule.step())
    """,
    "the baseline updates its weights 2 times and the candidate 3": "train(net(), steps=3 if B else 2)",
    "(model) gives 32 values in the baseline and 24 in the candidate": """
        class Model(Halves):
            def forward(self, x):
                return super().forward(x)[: 3 if B else 4]
        with torch.no_grad():
            Model(16, 8)(torch.randn(4, 16))
    """,
    "but the candidate leaves out out.pt (norm.running_mean)": """
        model = net(norm=nn.BatchNorm1d(32))
        train(model)
        torch.save(dict(model.named_parameters()) if B else model.state_dict(), "out.pt")
    """,
    "holds no numbers that a rerun can check": """
        reprotrack.watch("label", "cat" if B else "dog")
        train(net())
    """,
    "The candidate could not be rerun without rounding: RuntimeError: no way": """
        if B and not torch.backends.mkldnn.enabled:
            raise RuntimeError("no way")
        train(net())
    """,
    "does not fit into memory in float64": """
        if not torch.backends.mkldnn.enabled:
            raise torch.OutOfMemoryError("out of memory")
        train(net())
    """,
    "The runs compute in float64": """
        model = net(norm=nn.LayerNorm(32, eps=1e-9 if B else 1e-12)).double()
        train(model, torch.optim.SGD(model.parameters(), 0), loss=lambda x, y: F.cross_entropy(model(x.double()), y))
    """,
}


@pytest.mark.parametrize("reason", DOUBTS, ids=lambda reason: reason[:40])
def test_it_is_undecided_and_says_why(verify, reason):
    found = verify(DOUBTS[reason])
    assert (found.judgement, found.first, found.rounding) == ("undecided", None, None)
    assert reason in found.summary


HALF_PRECISION = """
    import gc
    from reprotrack.observed.trial.probe.shadows import Shadows
    if any(type(found) is Shadows and found.dtype == torch.float64 for found in gc.get_objects()):
        raise torch.OutOfMemoryError("out of memory")
    model = net(act=nn.LeakyReLU({slope})).bfloat16()
    train(model, loss=lambda x, y: F.cross_entropy(model(x.bfloat16()).float(), y))
"""


def test_half_precision_that_does_not_fit_in_float64_is_rerun_in_float32(verify):
    found = verify(HALF_PRECISION.format(slope="0.01"))
    assert (found.judgement, found.wide_dtype, found.trials) == ("rounding", "float32", 7)
    assert found.notes == ["float64 did not fit into memory, so the reruns computed in float32"]
    assert 1e-5 < found.rounding.smallest_fault < 4e-4


def test_float32_still_shows_a_fault_below_one_rounding_of_the_runs(verify):
    found = verify(HALF_PRECISION.format(slope="0.011 if B else 0.01"))
    assert (found.judgement, found.wide_dtype, found.first.site) == ("beyond_rounding", "float32", "act")


def test_noise_of_the_size_of_rounding_is_rounding(verify):
    found = verify("""
        import os
        class Shuffled(nn.Linear):
            def forward(self, x):
                order = torch.tensor(sorted(range(32), key=lambda _: os.urandom(8)))
                return F.linear(x[:, order], self.weight[:, order], self.bias)
        train(net(mid=Shuffled(32, 32)))
    """)
    assert found.judgement == "rounding"
    assert "the baseline does not repeat bit for bit; its record is within rounding of its rerun here" in found.notes
