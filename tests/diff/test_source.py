"""What can and what cannot change a program's numbers."""

import ast
import textwrap

import pytest

from reprotrack.diff.source.program import Program, changed_units
from reprotrack.diff.source.usage import Usage

SCRIPT = """
import argparse, logging, time
import torch
parser = argparse.ArgumentParser(description="Train.")
parser.add_argument("--period", default=1, help="How often.")
parser.add_argument("--rate", default=0.1)
args = parser.parse_args()
LIMIT = 3
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), args.rate)
def describe(loss, digits=3):
    return f"{loss.item():.{digits}f}"
def unused():
    return torch.rand(1)
def train(data, label):
    losses = []
    for x in data:
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        # HERE
    print(label, sum(losses))
train(torch.rand(LIMIT, 2), "first")
"""


def program(source):
    return Program({"train.py": ast.parse(source)})


def inserted(code):
    return SCRIPT.replace("        # HERE", textwrap.indent(code, " " * 8))


def matters(source):
    return any(changed_units(program(SCRIPT).live_in("train.py"), program(source).live_in("train.py")))


@pytest.mark.parametrize(
    "source",
    [
        inserted("print(describe(loss), model.weight.norm().item())"),
        inserted("if len(losses) % args.period == 0:\n    logging.info('%s', time.time())"),
        inserted("torch.save(model.state_dict(), f'{label}.pt')"),
        inserted("with open('log.txt', 'a') as file:\n    file.write(str(loss))"),
        inserted("for name, weight in model.named_parameters():\n    print(name, weight.grad.abs().max())"),
        inserted("assert torch.isfinite(loss)"),
        SCRIPT.replace('"first"', '"second"'),
        SCRIPT.replace("How often.", "Steps between lines.").replace("default=1,", "default=5,"),
        SCRIPT.replace("torch.rand(1)", "torch.rand(2)"),
        SCRIPT.replace("import argparse,", "import json, argparse,"),
    ],
)
def test_edits_that_only_report(source):
    assert source != SCRIPT and not matters(source)


@pytest.mark.parametrize(
    "source",
    [
        inserted("print(torch.rand(1))"),
        inserted("print(unused())"),
        inserted("print(model(x).mean().item())"),
        inserted("print(sum(len(batch) for batch in val_loader))"),
        inserted("for batch in val_loader:\n    pass"),
        inserted("model.eval()"),
        inserted("model.cpu()"),
        inserted("for weight in model.parameters():\n    weight *= 0.9"),
        inserted("model.weight.data[0] = 0"),
        inserted("torch.backends.mkldnn.enabled = False"),
        inserted("if loss > 2:\n    break"),
        inserted("import seaborn"),
        SCRIPT.replace("LIMIT = 3", "LIMIT = 4"),
        SCRIPT.replace("default=0.1", "default=0.2"),
        SCRIPT.replace("torch.rand(LIMIT", "torch.randn(LIMIT"),
        SCRIPT.replace("        optimizer.step()\n", "").replace(
            "    print(label", "    optimizer.step()\n    print(label"
        ),
        SCRIPT.replace("loss.backward()\n        optimizer.step()", "optimizer.step()\n        loss.backward()"),
    ],
)
def test_edits_that_can_change_numbers(source):
    assert matters(source)


def test_reordered_parameters_matter():
    source = "def f(a, b):\n    g(a - b)\nf(1, 2)"
    before, after = (program(text).live_in("train.py") for text in (source, source.replace("(a, b)", "(b, a)")))
    assert any(changed_units(before, after))


@pytest.mark.parametrize(
    ("source", "key", "live"),
    [
        ("every = args.every\nif step % every == 0:\n    print(step)", ("every",), False),
        ("if step % args.every == 0:\n    print(evaluate(model))", ("every",), True),
        ("def go(n, m):\n    print(n)\n    fit(m)\ngo(args.n, args.m)", ("n",), False),
        ("def go(n, m):\n    print(n)\n    fit(m)\ngo(args.n, m=args.m)", ("m",), True),
        ("print(cfg['optim']['lr'])\nAdam(p, **cfg['optim'])", ("optim", "lr"), True),
        ("print(cfg.log.size)\nLinear(cfg.model.size)", ("log", "size"), False),
        ("print(args.seed)\nnp.random.seed(0)", ("seed",), False),
        ("manual_seed(int(os.environ.get('TRIAL', 0)))", ("TRIAL",), True),
        ("@command()\ndef main(every):\n    if step % every:\n        print(step)", ("every",), False),
        ("torch.save(x, args.path)\nx = torch.load('x.pt')", ("path",), True),
    ],
)
def test_an_option_is_followed_to_its_uses(source, key, live):
    usage = Usage(program(source))
    units = usage.of_key(key)
    assert units and any(unit in usage.program.live for unit in units) == live
