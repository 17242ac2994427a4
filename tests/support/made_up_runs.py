"""A made-up training run, as the steps that tests.support.records writes."""

import itertools

import numpy as np

from reprotrack.diff.compare import compare_records
from reprotrack.schema.facts import Fact, facts_path, write_facts
from reprotrack.schema.files import keep_file
from reprotrack.schema.record import open_record, read_info
from reprotrack.schema.sites import MAIN_MODEL, Site
from tests.support.records import write_record

INIT = Site("init", "fc.weight")
INPUT = Site("input", MAIN_MODEL)
INNER = Site("forward", "fc", detail=True)
OUTPUT = Site("forward", MAIN_MODEL)
LOSS = Site("loss", "loss")
GRADIENT = Site("gradient", "fc.weight", replicated=True)
PARAMETER = Site("parameter", "fc.weight", replicated=True)
VALIDATION = Site("forward", MAIN_MODEL, no_grad=True)

_numbers = itertools.count()


def values(*seed):
    return np.random.default_rng(seed).uniform(1, 2, 6).astype(np.float32)


def training(steps=5):
    sites = (INPUT, INNER, OUTPUT, LOSS, GRADIENT, PARAMETER)
    run = [
        [(site, values(step, n)[0] if site is LOSS else values(step, n)) for n, site in enumerate(sites)]
        for step in range(steps)
    ]
    run[0].insert(0, (INIT, values(99)))
    return run


def nudged(array, ulp=1):
    changed = np.array(array)
    changed.reshape(-1).view(np.uint32)[0] += ulp
    return changed


def changed(run, step, site, change=nudged):
    return [
        [(at, change(array) if (number, at) == (step, site) else array) for at, array in entries]
        for number, entries in enumerate(run)
    ]


def _category(fact_id):
    if fact_id.startswith("code."):
        return "code"
    return "data" if fact_id.endswith(".csv") else "config"


def opened(run, facts=(), files=None, **options):
    """`files` maps a fact's id to the content that was kept."""
    folder = write_record(f"run-{next(_numbers)}", run, facts, **options)
    if files:
        kept = []
        for name, text in files.items():
            category = _category(name)
            copy = keep_file(folder, text if isinstance(text, bytes) else text.encode(), local=category == "data")
            kept.append(Fact(name, category, copy[-16:], detail={"kept": copy}))
        write_facts(facts_path(folder, "0"), [*facts, *kept], read_info(folder).id)
    return open_record(folder)


def compare(baseline, candidate, **options):
    return compare_records(opened(baseline), opened(candidate), **options)
