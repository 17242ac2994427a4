"""A patch can be undone, is made whole or not at all, and does not show."""

import copy
import inspect
import math
import os
import pickle
import random
import signal
import sys
import traceback

import pytest

from reprotrack.observed.patching import MissingName, Patches, look_up

HERE = sys.modules[__name__]


def divide(a, b=1):
    """Divides."""
    return a / b


class Tools:
    def method(self, x):
        return self, x

    @staticmethod
    def static(x):
        return x

    @classmethod
    def of_class(cls, x):
        return cls, x


class MoreTools(Tools):
    pass


@pytest.fixture
def patches():
    made = Patches()
    yield made
    made.undo()


def test_listeners_see_a_call_and_cannot_affect_it(patches):
    seen = []
    patches.observe(HERE, "divide", lambda *a, **k: seen.append((a, k)), lambda *a, **k: seen.append((a, k)))
    patches.observe(HERE, "divide", lambda *a, **k: 1 / 0, lambda *a, **k: 1 / 0)
    assert divide(6, b=3) == 2
    assert seen == [((6,), {"b": 3}), ((2, 6), {"b": 3})]


def test_a_listeners_failure_is_shown_only_when_debugging(patches, monkeypatch, capfd):
    patches.observe(HERE, "divide", lambda a: {}["absent"])
    divide(1)
    assert capfd.readouterr().err == ""
    monkeypatch.setenv("REPROTRACK_DEBUG", "1")
    divide(1)
    assert "KeyError: 'absent'" in capfd.readouterr().err


def test_what_a_signal_handler_raises_inside_a_listener_reaches_the_script(patches):
    def time_is_up(number, frame):
        raise TimeoutError

    patches.observe(HERE, "divide", lambda a: signal.raise_signal(signal.SIGUSR1))
    previous = signal.signal(signal.SIGUSR1, time_is_up)
    try:
        with pytest.raises(TimeoutError):
            divide(1)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_undoing_restores_the_original_the_last_patch_first(patches):
    original = divide
    patches.intercept(HERE, "divide", lambda function, a: function(a) + 1)
    patches.on_undo(lambda: 1 / 0)
    patches.intercept(HERE, "divide", lambda function, a: function(a) * 10)
    assert divide(1) == 20
    patches.undo()
    assert divide is original


def test_a_wrapper_that_somebody_wrapped_since_only_passes_calls_on(patches, monkeypatch):
    monkeypatch.setattr(HERE, "divide", divide)
    patches.intercept(HERE, "divide", lambda function, a: "ours")
    ours = divide
    HERE.divide = lambda a: ("theirs", ours(a))
    patches.undo()
    assert divide(4) == ("theirs", 4)


def test_a_failing_group_is_undone_and_earlier_patches_stay(patches):
    patches.intercept(HERE, "divide", lambda function, a: "earlier")
    earlier = divide
    with pytest.raises(MissingName, match=r"math\.absent does not exist"), patches.all_or_nothing():
        patches.intercept(HERE, "divide", lambda function, a: "later")
        patches.observe(math, "absent")
    assert (divide, divide(1)) == (earlier, "earlier")


def test_only_what_the_owner_defines_can_be_patched(patches):
    with pytest.raises(MissingName, match="MoreTools does not define method"):
        patches.observe(MoreTools, "method")
    assert look_up(os, "path.join") is os.path.join


def test_every_kind_of_method_binds_as_before(patches):
    before = dict(vars(Tools))
    seen = []
    for name in ("method", "static", "of_class"):
        patches.observe(Tools, name, lambda *arguments: seen.append(arguments))
    tools = MoreTools()
    assert (tools.method(1), tools.static(2), tools.of_class(3)) == ((tools, 1), 2, (MoreTools, 3))
    assert seen == [(tools, 1), (2,), (MoreTools, 3)]
    patches.undo()
    assert dict(vars(Tools)) == before


def test_a_built_in_or_bound_method_does_not_become_a_method_of_a_class_that_stores_it(patches):
    generator = random.seed.__self__
    patches.observe(math, "floor")
    patches.observe(random, "getstate")
    holder = type("Holder", (), {"floor": math.floor, "getstate": random.getstate})()
    assert (holder.floor(1.5), holder.getstate()) == (1, generator.getstate())
    assert random.getstate.__self__ is generator


@pytest.mark.parametrize(("owner", "name"), [(HERE, "divide"), (Tools, "method"), (math, "floor"), (random, "seed")])
def test_a_wrapper_looks_and_pickles_like_the_original(patches, owner, name):
    def looks(function):
        return function.__name__, function.__doc__, inspect.signature(function)

    original = getattr(owner, name)
    patches.observe(owner, name)
    wrapper = getattr(owner, name)
    assert wrapper is not original
    assert looks(wrapper) == looks(original)
    assert copy.deepcopy(wrapper) is wrapper
    pickled = pickle.dumps(wrapper)
    assert pickle.loads(pickled) is wrapper
    patches.undo()
    assert pickle.loads(pickled) is original


@pytest.mark.parametrize(("owner", "name"), [(HERE, "divide"), (math, "floor")])
def test_a_wrapper_leaves_no_frame_in_a_traceback(patches, owner, name):
    def frames():
        with pytest.raises(TypeError) as caught:
            getattr(owner, name)("text")
        return traceback.format_tb(caught.value.__traceback__)

    plain = frames()
    patches.observe(owner, name)
    patches.observe(owner, name)
    assert frames() == plain


def test_an_audit_listener_hears_its_event_until_it_is_undone(patches):
    heard = []
    patches.listen("reprotrack.test", lambda *arguments: 1 / 0)
    patches.listen("reprotrack.test", lambda *arguments: heard.append(arguments))
    sys.audit("reprotrack.test", 1, 2)
    sys.audit("reprotrack.other", 3)
    patches.undo()
    sys.audit("reprotrack.test", 4)
    assert heard == [(1, 2)]


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_keeps_the_patches_and_undoes_only_its_own(patches):
    patches.intercept(HERE, "divide", lambda function, a: 7)
    child = os.fork()
    if not child:
        patched = divide(1)
        patches.undo()
        os._exit(int(patched * 10 + divide(1)))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 71
    assert divide(1) == 7
