"""The table of loops in docs/recording.md: recording changes no bit, reruns are identical, and a change is located."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import reprotrack
from tests.support.loops import PLANTED, STEPS, Data, check_loop, network, state, train

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def plain(data):
    return train(data, network(data))


def accumulation(data):
    model = network(data)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(STEPS):
        for number in (100 + step, step, 200 + step):
            model(data(number)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return state(model)


def clipping(data):
    model = network(data)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad(set_to_none=False)
        model(data(step)).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return state(model)


def amp_with_skipped_steps(data):
    model = network(data)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(data.device, init_scale=64)
    for number in (0, "overflow", 1, "overflow", 2, 3, 4):
        optimizer.zero_grad()
        with torch.autocast(data.device, torch.float16):
            loss = model(data(99 if number == "overflow" else number)).float().square().mean()
        scaler.scale(loss * (1e30 if number == "overflow" else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 16
    return state(model)


def scheduler(data):
    model = network(data)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=STEPS + 1)
    return train(data, model, optimizer, after=lambda step: schedule.step())


def foreach(data):
    model = network(data)
    return train(data, model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, foreach=True))


def fused(data):
    model = network(data)
    return train(data, model, torch.optim.AdamW(model.parameters(), fused=True))


def lbfgs(data):
    model = network(data).eval()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure(x):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x)
        loss.backward()
        return loss

    for step in range(STEPS):
        optimizer.step(partial(closure, data(step)))
    return state(model)


def two_optimizers(data):
    models = network(data), network(data)
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    for step in range(STEPS + 1):
        optimizers[step % 2].zero_grad()
        models[1](models[0](data(step))).square().mean().backward()
        optimizers[step % 2].step()
    return state(*models)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    def step(self, closure=None):
        self.inner.step()


def wrapping_optimizer(data):
    model = network(data)
    return train(data, model, Lookahead(torch.optim.SGD(model.parameters(), 0.1)))


def validation(data):
    model = network(data)
    scores = []

    def validate(step):
        with torch.inference_mode():
            scores.append(model.eval()(data(100 + step)))
        model.train()

    return train(data, model, after=validate) + scores


def shared_and_frozen(data):
    first, last, frozen = (nn.Linear(8, 8) for _ in range(3))
    last.weight = first.weight
    return train(data, nn.Sequential(first, nn.Tanh(), frozen.requires_grad_(False), first, last).to(data.device))


def lazy(data):
    return train(data, nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.LazyLinear(8)).to(data.device))


def in_place(data):
    return train(data, network(data, partial(nn.ReLU, inplace=True)))


class Checkpointed(nn.Module):
    def __init__(self, data, reentrant):
        super().__init__()
        self.stem, self.body, self.reentrant = nn.Linear(8, 8).to(data.device), network(data), reentrant

    def forward(self, x):
        return checkpoint(self.body, self.stem(x), use_reentrant=self.reentrant)


def checkpointing(data):
    return train(data, Checkpointed(data, reentrant=False))


def reentrant_checkpointing(data):
    return train(data, Checkpointed(data, reentrant=True))


def sparse_gradients(data):
    model = nn.Embedding(20, 8, sparse=True).to(data.device)
    ids = torch.arange(6, device=data.device)
    return train(data, model, torch.optim.SparseAdam(model.parameters()), forward=lambda x: model(ids) * x)


def channels_last(data):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1))
    model.to(data.device, memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        return train(data, model, forward=lambda x: model(x.view(2, 2, 3, 4).permute(0, 3, 1, 2)).reshape(6, 8))


def bare_tensors(data):
    weight = torch.randn(8, 8, device=data.device, requires_grad=True)
    train(data, nn.Identity(), torch.optim.Adam([weight]), forward=lambda x: x @ weight)
    return [weight]


def averaged_copy(data):
    model = network(data)
    average = torch.optim.swa_utils.AveragedModel(model)
    return train(data, model, after=lambda step: average.update_parameters(model)) + state(copy.deepcopy(average))


def per_sample_gradients(data):
    model = nn.Linear(8, 8).to(data.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    gradient = torch.func.grad(lambda p, x: torch.func.functional_call(model, p, x).square().sum())
    per_sample = torch.func.vmap(gradient, (None, 0))
    for step in range(STEPS):
        gradients = per_sample({name: p.detach() for name, p in model.named_parameters()}, data(step))
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name].clamp(-1, 1).mean(0)
        optimizer.step()
    return state(model)


def scripted(data):
    return train(data, nn.Sequential(torch.jit.script(nn.Linear(8, 8)), nn.Linear(8, 8)).to(data.device))


def marked_steps(data):
    return by_hand(data, reprotrack.step)


LOOPS = [
    plain,
    accumulation,
    amp_with_skipped_steps,
    lbfgs,
    two_optimizers,
    wrapping_optimizer,
    validation,
    shared_and_frozen,
    lazy,
    checkpointing,
    sparse_gradients,
    bare_tensors,
    per_sample_gradients,
    scripted,
    marked_steps,
]
# These take the same paths through the recorder as one of the above.
VARIANTS = [clipping, scheduler, foreach, fused, in_place, reentrant_checkpointing, channels_last, averaged_copy]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loop", [*LOOPS, *(pytest.param(loop, marks=pytest.mark.slow) for loop in VARIANTS)])
def test_a_change_is_found_at_its_step(loop, device):
    assert check_loop(loop, device=device)["step"] == PLANTED


@pytest.mark.parametrize("level", ["light", "modules", "full"])
def test_every_level_finds_the_step(level):
    assert check_loop(clipping, level=level)["step"] == PLANTED


def by_hand(data, after=lambda: None):
    model = network(data)
    for step in range(STEPS):
        model.zero_grad()
        model(data(step)).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        after()
    return state(model)


def by_hand_without_modules(data):
    weight = torch.randn(8, 8, device=data.device, requires_grad=True)
    for step in range(STEPS):
        (data(step) @ weight).square().mean().backward()
        weight.data -= 0.1 * weight.grad
        weight.grad = None
    return [weight]


@torch.no_grad()
def inference(data):
    model = network(data).eval()
    return [model(data(step)) for step in range(STEPS)]


@torch.no_grad()
def transformer_in_eval_mode(data):
    model = nn.Transformer(64, 4, 2, 1, 128, batch_first=True).to(data.device).eval()
    padding = torch.arange(16, device=data.device) >= torch.tensor([[16], [9]], device=data.device)
    batches = (data(step, 2, 16, 64) for step in range(STEPS))
    return [model(x, x, src_key_padding_mask=padding if n % 2 else None) for n, x in enumerate(batches)]


@pytest.mark.filterwarnings("ignore:.*nested tensors.*")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loop", [by_hand, by_hand_without_modules, inference, transformer_in_eval_mode])
def test_without_an_optimizer_a_change_is_found_at_its_call(loop, device):
    first = check_loop(loop, device=device)
    assert (first["step"], first["call"]) == (0, PLANTED)


def test_the_last_update_by_hand_is_recorded():
    for name, rate in (("a", 0.1), ("b", 0.2)):
        with reprotrack.record(out=name, mlflow=False):
            weight = torch.ones(3, requires_grad=True)
            weight.square().sum().backward()
            weight.data -= rate * weight.grad
    assert reprotrack.compare("a", "b").first_divergence["phase"] == "parameter"


def test_checkpointing_leaves_the_same_record_as_none():
    for name in ("plain", "checkpointed"):
        with reprotrack.record(out=name, mlflow=False):
            torch.manual_seed(0)
            model = Checkpointed(Data(), reentrant=False)
            model.body[1].track_running_stats = False  # recomputing would update them twice
            if name == "plain":
                model.forward = lambda x, model=model: model.body(model.stem(x))
            train(Data(), model)
    assert reprotrack.compare("plain", "checkpointed").verdict == "identical"
