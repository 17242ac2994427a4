"""A widened function gives what it gives in float64, while it sees the dtypes that it asked for."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from reprotrack.observed.trial.probe.widening import Widening

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def written_through_views(x):
    y = x * 1.1
    y[1:, ::2].mul_(y[:-1, 1::2].clone())
    y.T[0] += 0.3
    return y


def into_out(x):
    out = x.new_empty(0)
    torch.add(x / 3, 0.1, out=out)
    return torch.mul(out, out, out=out)


def with_running_statistics(x):
    mean, variance = x.new_zeros(8), x.new_ones(8)
    return F.batch_norm(x / 3, mean, variance, training=True) + mean * variance


def gradient(x):
    x = (x / 3).requires_grad_()
    F.layer_norm(F.gelu(x) @ x.T, (6,)).logsumexp(1).sum().backward()
    return x.grad


def in_inference_mode(x):
    with torch.inference_mode():
        return F.linear(x / 3, x).softmax(-1).to(x.dtype).reshape(-1).contiguous()


def adam(fused):
    def stepped(x):
        weight = nn.Parameter(x / 3)
        optimizer = torch.optim.AdamW([weight], 0.01, **{"fused" if fused else "foreach": True})
        for _ in range(2):
            weight.grad = weight.detach().sin()
            optimizer.step()
        return weight.detach()

    return stepped


FUNCTIONS = {
    "views": written_through_views,
    "out": into_out,
    "batch norm": with_running_statistics,
    "backward": gradient,
    "inference mode": in_inference_mode,
    "foreach": adam(fused=False),
    "fused": adam(fused=True),
    "constants": lambda x: x * torch.tensor(0.1, dtype=x.dtype) + x.new_tensor([0.3]) + torch.full_like(x, 0.7),
    "item": lambda x: x * (x / 3).sum().item() * (x / 7).tolist()[0][0],
    "deep copy": lambda x: copy.deepcopy(x / 3) * 1,
    "choices": lambda x: (1 + x * 1e-10).argmax(1).to(x.dtype),
    "convolution": lambda x: F.conv1d(x[None] / 3, (x / 7).view(4, 6, 2)),
    "expanded": lambda x: (x[:1] / 3).expand(4, 8) + x.sum(0),
}


def widened(function, *arguments, wide="float64"):
    with Widening(torch, wide, lambda call: None, lambda tensor: None) as widening:
        result = function(*arguments)
    return result, widening.shadows.read(result), widening


def numbers(dtype, device="cpu"):
    return torch.randn(6, 8, generator=torch.Generator().manual_seed(0)).to(device, dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_result_is_that_of_float64(name, dtype, device):
    x = numbers(dtype, device)
    result, exact, widening = widened(FUNCTIONS[name], x)
    torch.testing.assert_close(exact, FUNCTIONS[name](x.double()), rtol=1e-13, atol=1e-14)
    assert result.dtype == dtype
    assert torch.equal(result, exact.to(dtype))
    assert not widening.unwidened


def test_integers_and_complex_numbers_are_widened_too():
    def rotate(x, dtype):
        angles = torch.outer(
            torch.arange(6), 10000 ** (-torch.arange(4) / 4 if dtype is None else -torch.arange(4.0, dtype=dtype) / 4)
        )
        return torch.view_as_real(
            torch.view_as_complex(x.view(6, 4, 2) / 3) * torch.polar(torch.ones_like(angles), angles)
        )

    x = numbers(torch.float32)
    torch.testing.assert_close(widened(rotate, x, None)[1], rotate(x.double(), torch.float64), rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_random_numbers_are_those_of_the_plain_run(dtype, device):
    def draw():
        torch.manual_seed(1)
        noise = torch.randn(64, dtype=dtype, device=device), torch.empty(64, dtype=dtype, device=device).uniform_()
        return torch.cat([*noise, F.dropout(noise[0], 0.5), torch.rand(3, device=device).to(dtype)])

    result, _, widening = widened(draw)
    assert torch.equal(result, draw())
    assert not widening.unwidened


def test_dropout_keeps_the_precision_of_its_input():
    x = numbers(torch.bfloat16)
    _, exact, _ = widened(lambda: torch.native_dropout(x / 3, 0.25, True)[0])
    torch.testing.assert_close(exact, (x.double() / 3 / 0.75) * (exact != 0), rtol=1e-14, atol=0)


def test_a_write_behind_torchs_back_counts_and_is_noted():
    def written(x):
        y = x / 3
        y.numpy()[0, 0] = 5
        return y * 2

    x = numbers(torch.float32)
    _, exact, widening = widened(written, x)
    assert (exact[0, 0], exact[1, 1]) == (10, x[1, 1].double() / 3 * 2)
    assert (list(widening.unwidened), widening.coarsest_unwidened) == (
        ["code outside torch's operators (float32)"],
        "float32",
    )


def test_an_operator_without_a_float64_kernel_computes_in_float32_and_is_noted():
    @torch.library.custom_op("widening_test::third", mutates_args=())
    def third(x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.float64:
            raise RuntimeError("not implemented for Double")
        return x / 3

    x = numbers(torch.bfloat16)
    _, exact, widening = widened(third, x)
    assert torch.equal(exact, (x.float() / 3).double())
    assert list(widening.unwidened) == ["widening_test.third (float32)"]


def test_in_float32_only_half_precision_is_widened():
    x = numbers(torch.bfloat16)
    assert torch.equal(widened(lambda: x / 3 / 7, wide="float32")[1], x.float() / 3 / 7)


def test_data_costs_no_shadow_and_a_shadow_goes_with_its_tensor():
    data = numbers(torch.float32)
    result, exact, widening = widened(lambda: data[torch.tensor([0, 2])] / 3)
    assert not widening.shadows.has_shadow(data)
    memory = weakref.ref(exact.untyped_storage())
    del exact
    gc.collect()
    assert memory() is not None
    del result
    gc.collect()
    assert memory() is None
