"""A loss module that is built for each call is one site, also against records that number each."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import reprotrack
from reprotrack.observed.recorder import module_names
from reprotrack.schema.record import open_record


class WithLoss(nn.Module):
    """As those of transformers are."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, inputs, labels):
        scores = self.fc(inputs)
        return scores, nn.CrossEntropyLoss()(scores, labels)


def train(name, steps=6, wrong_at=None):
    torch.manual_seed(0)
    model, weighted = WithLoss(), nn.CrossEntropyLoss(torch.ones(3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with reprotrack.record(out=name, mlflow=False):
        for step in range(steps):
            if step == 3:
                prune.l1_unstructured(model.fc, "weight", 2)
            labels = torch.tensor([0, 2])
            scores, loss = model(torch.randn(2, 4), labels)
            smoothing = 0.1 if step == wrong_at else 0.0
            (
                loss + weighted(scores, labels) + nn.CrossEntropyLoss(label_smoothing=smoothing)(scores, labels)
            ).backward()
            optimizer.step()
    return open_record(name).traces["0"]


def test_sites_do_not_grow_with_the_steps():
    short, long = train("short"), train("long", steps=30)
    assert short.sites == long.sites and not long.has_renamed_sites
    losses = {site.name for site in long.sites if "Loss" in site.name and site.phase != "final"}
    assert losses == {"CrossEntropyLoss", "CrossEntropyLoss#2", "CrossEntropyLoss#2.weight"}


@pytest.mark.parametrize("wrong_at", [None, 4])
def test_a_record_that_numbers_each_loss_is_compared_site_by_site(wrong_at):
    with patch.object(module_names, "WEIGHABLE_LOSSES", ()):
        numbered = train("numbered")
    today = train("today", wrong_at=wrong_at)
    assert numbered.has_renamed_sites and set(numbered.sites) == set(today.sites)
    for pair in (("numbered", "today"), ("today", "numbered")):
        comparison = reprotrack.compare(*pair)
        if wrong_at is None:
            assert comparison.verdict == "identical"
        else:
            first = comparison.first_divergence
            assert (first["step"], first["phase"], first["site"], first["call"]) == (
                4,
                "forward",
                "CrossEntropyLoss",
                1,
            )
