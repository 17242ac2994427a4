import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name, _validate_param, _validate_tag

from reprotrack.store import keys
from reprotrack.store.tracking import connect

AWKWARD = ["lib.libstdc++", "a[0]", "a_0_", "a(0)", "group@pkg", "a//b", "a/", "/a", "a/./b", "..a", ".", "", " a", "a"]
AWKWARD += ["a=b", "a,b", "a:b", "a\n", "\udc80", "größe", "學習率", "x" * 300 + "1", "x" * 300 + "2"]


@given(
    st.text(st.sampled_from("a./ +[\n_é\0-"), max_size=8)
    | st.text(st.sampled_from("aé/[學"), min_size=245, max_size=255)
)
@example("a\n")
def test_mlflow_takes_any_key(key):
    safe = keys.safe_key(key)
    _validate_metric_name(safe)
    assert _validate_param(safe, "x").key == _validate_tag(safe, "x").key == safe
    assert keys.safe_key(safe) == safe


def test_keys_that_mlflow_takes_stay_as_they_are():
    for key in ("config.optim.lr", "file.data/my set.csv", "größe"):
        assert keys.safe_key(key) == key


def test_awkward_keys_and_values_arrive_and_stay_apart():
    values = {"long1": "é" * 7000 + "1", "long2": "é" * 7000 + "2", "lone": "a\udcffb", "nul": "a\0b", "empty": ""}
    params = {**{key: str(number) for number, key in enumerate(AWKWARD)}, **values}
    with connect() as store:
        run_id = store.create_run(store.experiment(), "r", 1.0, {}).info.run_id
        store.log(run_id, params=params, tags=params)
        data = store.run(run_id).data
    for stored in (data.params, data.tags):
        assert len({stored[keys.safe_key(key)] for key in params}) == len(params)
        assert stored["long1"].startswith("ééé") and "7,001 characters" in stored["long1"]


def test_filters_find_any_name():
    names = [
        "it's",
        'say "x"',
        "both ' and \"",
        "a\\b",
        "a\\",
        "50%_",
        "x' and tags.y = 'z",
        "größe",
        "two\nlines",
        "'q'",
    ]
    with connect() as store:
        for name in names:
            store.create_run(store.experiment(), name, 1.0, {keys.NAME: name})
        for name in names:
            found = store.runs(keys.equals(keys.tag(keys.NAME), name))
            assert [run.data.tags[keys.NAME] for run in found] == [name]


@pytest.mark.parametrize("limit", [100, keys.TAG_LENGTH])
def test_a_value_at_the_limit_is_whole(limit):
    assert keys.safe_value("x" * limit, limit) == "x" * limit
    assert len(keys.safe_value("x" * (limit + 1), limit)) == limit
