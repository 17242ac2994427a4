"""Each source of chance in real trials. test_decisions.py has what is concluded from noise."""

import pytest

from tests.support.scenes import explain, run, script, story

RANDOM_HASH = {"PYTHONHASHSEED": None}
SOURCES = {
    "seed-python": ("import random", "random.random()"),
    "seed-numpy": ("import random, numpy\nrandom.seed(1)", "numpy.random.rand()"),
    "seed-own-generators": ("import numpy\nnumpy.random.seed(1)\nrng = numpy.random.default_rng()", "rng.random()"),
    "fixed-entropy": ("import uuid", "uuid.uuid4().int % 1000003"),
    "fixed-seeds": ("import random, datetime\nrandom.seed(datetime.datetime.now().microsecond)", "random.random()"),
    "fixed-clock": ("", "os.getpid()"),
    "PYTHONHASHSEED": ("", "hash('word') % 1000003"),
}


def differing_pair(*candidate_args, env=None):
    """Records until chance has made the runs differ."""
    baseline = run("a", env=env)
    names = (f"b{attempt}" for attempt in range(40))
    return next(name for name in names if run(name, *candidate_args, env=env).hash != baseline.hash)


@pytest.mark.slow
@pytest.mark.parametrize("remedy", SOURCES)
def test_the_source_of_noise_is_named_with_the_one_remedy_that_ends_it(remedy):
    setup, value = SOURCES[remedy]
    script(setup, f"{value} if step >= 3 else 1")
    found = explain("a", differing_pair("--shown", "2", env=RANDOM_HASH))
    assert (found.outcome, found.causes) == ("nondeterministic", ()), story(found)
    assert (found.noise.step, found.noise.site, found.noise.remedies) == (3, "total", (remedy,))
    assert found.noise.kind == ("hash" if remedy == "PYTHONHASHSEED" else "generator")


def test_two_sources_need_both_remedies_and_the_fix_names_the_line():
    path = script("import random\nown = random.Random()", "own.random() + (hash('word') % 1009 if step > 5 else 0)")
    found = explain("a", differing_pair(env=RANDOM_HASH))
    assert found.noise.remedies == ("seed-own-generators", "PYTHONHASHSEED"), story(found)
    line = path.read_text().splitlines().index("own = random.Random()") + 1
    assert found.fix[:2] == (f"give a seed to the generator that is made at train.py:{line}", "export PYTHONHASHSEED=0")


@pytest.mark.slow
@pytest.mark.parametrize("coin", ["len(next(iter({'cat', 'horse'})))", "random.random() < 0.5"])
def test_a_coin_flip_never_passes_for_a_cause(coin):
    script(f"import random\ncoin = {coin}", "coin")
    other = differing_pair("--shown", "2", "--late", "2", env=RANDOM_HASH)
    # One of the two runs agrees with the first control by chance.
    for pair in (("a", other), (other, "a")):
        found = explain(*pair)
        assert found.outcome == "nondeterministic", story(found)
