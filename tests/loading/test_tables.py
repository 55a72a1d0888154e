"""pandas objects are matched by their labels, and their groups are pandas's own."""

import keras
import numpy as np
import pandas as pd
import pytest

from keras_seqops import data, predict
from tests.frameworks import once_per_backend

pytestmark = once_per_backend

EVENTS = pd.DataFrame({"id": [7, 3, 7, 5], "part": list("baba"), "reading": [7.0, 3, 7, 5]})
GROUPS = EVENTS.groupby("id")["reading"]


def first_steps_and_labels(groups, labels):
    x, y = data.Batches(groups, labels)[0]
    return x[:, 0].tolist(), y.reshape(len(y), -1)[:, 0].tolist()


BY_KEY = {
    "series": pd.Series({7: 7, 5: 5, 3: 3}),
    "more keys": pd.Series({9: 9, 7: 7, 5: 5, 3: 3}),
    "numbered rows that hold all keys": pd.Series(np.arange(10)),
    "table": pd.DataFrame({"y": [5, 7, 3]}, [5, 7, 3]),
    "key as a column": pd.DataFrame({"id": [5, 7, 3], "z": [5, 7, 3]}).assign(id=[5, 7, 3]),
    "lists": pd.Series({7: [7, 7], 5: [5], 3: [3]}),
    "groups in another order": EVENTS.groupby("id", sort=False)["reading"],
}


@pytest.mark.parametrize("name", BY_KEY)
def test_an_index_that_holds_the_keys_is_aligned(name):
    assert first_steps_and_labels(GROUPS, BY_KEY[name]) == ([3, 5, 7], [3, 5, 7])


def test_several_keys_in_any_order_of_levels():
    labels = pd.Series([7, 5, 3], pd.MultiIndex.from_arrays([list("baa"), [7, 5, 3]]))
    groups, labels = EVENTS.groupby(["id", "part"])["reading"], labels.rename_axis(["part", "id"])
    assert first_steps_and_labels(groups, labels) == ([3, 5, 7], [3, 5, 7])


@pytest.mark.parametrize("index", [None, list("xyz"), [10, 20, 30]], ids=str)
def test_an_index_that_has_nothing_to_do_with_the_keys_counts_by_position(index):
    assert first_steps_and_labels(GROUPS, pd.Series([1, 2, 3], index))[1] == [1, 2, 3]


@pytest.mark.parametrize(
    ("groups", "labels", "message"),
    [
        (GROUPS, pd.Series({3: 0, 5: 0, 8: 0}), r"lacks 1 of 3 keys, such as \[7\]"),
        (GROUPS, pd.Series(0, pd.Index(["3", "5", "7"], name="id")), "lacks 3 of 3 keys"),
        (GROUPS, EVENTS.set_index("id").reading, "the key 7 more than once"),
        (GROUPS, EVENTS[1:3].groupby("id").reading, r"lacks 1 of 3 keys, such as \[5\]"),
        (
            EVENTS.groupby([2, 0, 2, 1] * np.ones(4, int), sort=False).reading,
            pd.Series([0] * 3),
            "orders differ",
        ),
        (pd.Series([[1], [2]], [1, 0]), pd.Series([0, 0]), "orders differ"),
    ],
)
def test_labels_that_do_not_fit_or_can_be_read_both_ways(groups, labels, message):
    with pytest.raises(ValueError, match=message):
        data.Batches(groups, labels)


def test_without_groups_a_series_is_aligned_with_the_first():
    x = pd.Series({"b": [2, 2], "a": [1]})
    assert first_steps_and_labels(x, pd.Series({"a": 1, "b": 2})) == ([2, 1], [2, 1])


def test_the_rows_of_two_groupings_of_one_table_are_matched():
    table = pd.DataFrame({"id": [1, 1, 2], "time": [2, 1, 1]})
    x, y = data.Batches(table.sort_values("time").groupby("id").time, table.groupby("id").time)[0]
    assert x.tolist() == y.tolist() == [[1, 2], [1, 0]]


def test_columns_are_matched_by_name():
    tables = [pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [2], "a": [1]})]
    assert data.pad(tables).values.tolist() == [[[1, 2]]] * 2
    with pytest.raises(ValueError, match=r"`sequences\[1\]` must have the columns \['a', 'b'\]"):
        data.pad([tables[0], tables[1].rename(columns={"a": "c"})])


NUMBERS = EVENTS[["id", "reading"]]
WITH_KEYS = {
    "name": lambda: NUMBERS.groupby("id"),
    "column": lambda: NUMBERS.groupby(NUMBERS.id),
    "array": lambda: NUMBERS.groupby(NUMBERS.id.to_numpy()),
    "grouper": lambda: NUMBERS.groupby(pd.Grouper(key="id")),
    "not as index": lambda: NUMBERS.groupby("id", as_index=False),
    "tuple": lambda: NUMBERS.set_axis([("a", 0), ("a", 1)], axis=1).groupby([("a", 0)]),
}


@pytest.mark.parametrize("name", WITH_KEYS)
def test_a_key_is_no_feature(name):
    assert data.pad(WITH_KEYS[name]()).values.shape == (3, 2, 1)


def test_a_key_that_is_selected_is_a_feature():
    assert data.pad(NUMBERS.groupby("id")[["id", "reading"]]).values.shape == (3, 2, 2)


@pytest.mark.parametrize("sort", [True, False])
@pytest.mark.parametrize("by", ["category", "two", "day"])
def test_empty_groups_are_sequences(by, sort):
    days = pd.to_datetime(["2024-01-04", "2024-01-01", "2024-01-04", "2024-01-02"])
    table = EVENTS.assign(id=pd.Categorical(EVENTS.id, [9, 7, 4, 5, 3, 1]), day=days)
    keys = {"category": "id", "two": ["part", "id"], "day": pd.Grouper(key="day", freq="D")}
    groups = table.groupby(keys[by], observed=False, sort=sort)["reading"]
    values, lengths = data.pad(groups)
    assert 0 in lengths
    assert (lengths.tolist(), values.sum(1).tolist()) == (list(groups.size()), list(groups.sum()))


def test_predict_matches_tables_across_its_windows(monkeypatch):
    monkeypatch.setattr("keras_seqops._predict.predict._BATCHES_AT_ONCE", 1)
    x, extra = keras.Input((None,), name="x"), keras.Input((1,), name="extra")
    model = keras.Model({"x": x, "extra": extra}, keras.ops.min(x, 1) + 10 * extra[:, 0])
    given = {"extra": BY_KEY["table"], "x": GROUPS}
    assert predict(model, given, batch_size=2, verbose=0).tolist() == [33, 55, 77]


def test_nested_lists_of_polars():
    polars = pytest.importorskip("polars")
    column = polars.Series([[[1.0, 2.0], [3.0, 4.0]], [], [[5.0, 6.0]]])
    values, lengths = data.pad(column)
    assert (values[:, 0].tolist(), lengths.tolist()) == ([[1, 2], [0, 0], [5, 6]], [2, 0, 1])
    assert data.Batches(column, polars.Series([1, 2, 3]))[0][0].shape == (3, 2, 2)
