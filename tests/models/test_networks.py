import numpy as np
import pytest
import torch

from reprotrack.models import batches
from reprotrack.models.mlp import MLP
from reprotrack.models.revblock import RevBlock, RevStack
from reprotrack.numerics.ulp import difference
from tests.support.commands import python
from tests.support.published import MLP_OUTPUT


def test_seed_0_gives_the_published_output_on_the_first_batch():
    torch.manual_seed(0)
    model = MLP()
    inputs, _ = next(batches.stream(model.input_shape, 10, 0.1))
    apart = difference(np.array(MLP_OUTPUT, np.float32), model(inputs).detach().numpy(), "float32")
    assert apart.max_ulp <= 16
    assert [name for name, _ in model.net.named_children()] == ["linear0", "linear1"]


def test_a_block_has_the_stated_layers():
    block = RevBlock(8)
    convolutions = [tuple(layer.weight.shape) for layer in block.modules() if isinstance(layer, torch.nn.Conv2d)]
    assert convolutions == [(4, 8, 3, 3), (4, 1, 5, 5), (8, 8, 1, 1)]
    x1, x2 = torch.randn(2, 2, 8, 5, 7)
    y1, y2 = block(x1, x2)
    assert y1 is x2
    assert torch.equal(y2, x1 + block.residual(x2))


def test_the_inverse_recovers_both_halves():
    stack = RevStack(6, 8).double().eval()
    x1, x2 = torch.randn(2, 2, 8, 6, 6, dtype=torch.float64)
    y1, y2 = stack(x1, x2)
    assert not torch.allclose(y1, x1)
    torch.testing.assert_close(stack.inverse(y1, y2), (x1, x2), rtol=0, atol=1e-13)


def test_an_epoch_visits_every_example_once_in_a_new_order():
    torch.manual_seed(0)
    source = batches.epochs((3,), 4, 0.0, 10)
    first, second = (torch.cat([next(source)[0] for _ in range(3)])[:, 0] for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(first.sort().values, second.sort().values)
    assert len(first.unique()) == 10


@pytest.mark.parametrize("module", ["reprotrack.models", "train"])
def test_importing_leaves_the_import_order_open(module, pytestconfig):
    code = f"import sys, {module}; print('torch' in sys.modules)"
    assert python("-c", code, cwd=pytestconfig.rootpath).stdout == "False\n"
