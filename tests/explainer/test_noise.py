"""Each source of chance in real trials. test_decisions.py has what is concluded from noise."""

import textwrap

import pytest

from tests.support.scenes import causes, explain, run, script, story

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
    assert found.fix[0].endswith(f"each generator that is made at train.py:{line}")
    assert found.fix[1] == "export PYTHONHASHSEED=0"


@pytest.mark.slow
@pytest.mark.parametrize("coin", ["len(next(iter({'cat', 'horse'})))", "random.random() < 0.5"])
def test_a_coin_flip_never_passes_for_a_cause(coin):
    script(f"import random\ncoin = {coin}", "coin")
    other = differing_pair("--shown", "2", "--late", "2", env=RANDOM_HASH)
    # One of the two runs agrees with the first control by chance.
    for pair in (("a", other), (other, "a")):
        found = explain(*pair)
        assert found.outcome == "nondeterministic", story(found)


RACE = """
import multiprocessing, random, time
from concurrent.futures import ThreadPoolExecutor, as_completed
def fetch(shard):
    time.sleep(float.fromhex("0x0." + open("/dev/urandom", "rb").read(2).hex()) / 20)
    return random.Random(shard).random()
"""
POOLS = {
    "threads": """
        with ThreadPoolExecutor(5) as pool:
            shards = [job.result() for job in as_completed({pool.submit(fetch, n) for n in range(5)})]
    """,
    "processes": """
        with multiprocessing.Pool(5) as pool:
            shards = list(pool.imap_unordered(fetch, range(5)))
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("pool", POOLS)
def test_results_taken_as_they_complete_are_named_with_their_line(pool):
    path = script(RACE + textwrap.dedent(POOLS[pool]), "hash(tuple(shards)) % 1009", steps=2)
    found = explain("a", differing_pair("--shown", "2"))
    assert (found.noise.kind, found.noise.remedies) == ("order", ("submission-order",)), story(found)
    line = next(number for number, text in enumerate(path.read_text().splitlines(), 1) if "shards =" in text)
    assert found.fix[0].endswith(f"train.py:{line}")


@pytest.mark.slow
def test_a_constant_is_no_remedy_for_seeds_that_must_differ_among_themselves():
    setup = "import numpy\nshards = [numpy.random.default_rng(id(object()) + n).random() for n in range(3)]"
    script(setup, "sum(shards)", steps=2)
    found = explain("a", differing_pair())
    assert (found.outcome, found.noise.remedies) == ("nondeterministic", ()), story(found)


@pytest.mark.slow
def test_a_cause_in_a_script_that_starts_a_thread_is_repeated():
    script("import threading\nthreading.Thread(target=print).start()", steps=2)
    run("a")
    run("b", "--rate", "2")
    found = explain()
    assert (causes(found), found.trials) == ({"arg.rate"}, 13), story(found)


@pytest.mark.slow
def test_the_names_of_temporary_files_give_neither_a_cause_nor_a_remedy():
    script("import tempfile\nwith tempfile.TemporaryDirectory() as folder: coin = ord(folder[-1]) % 4", "coin")
    found = explain("a", differing_pair("--shown", "2"))
    assert found.outcome != "confirmed" and not (found.noise and found.noise.remedies), story(found)
