"""`max_steps`, `limit` and `y_value`, and sequences from generators and tables."""

import numpy as np
import pytest

from keras_seqops import data

LENGTHS = np.random.default_rng(0).integers(1, 40, 300)
X = [np.full(n, i + 1) for i, n in enumerate(LENGTHS)]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("arrange", ["given", "balanced", "similar"])
def test_each_epoch_keeps_the_budget_and_its_number_of_batches(arrange, shuffle):
    batches = data.Batches(X, batch_size=12, max_steps=100, arrange=arrange, shuffle=shuffle)
    count, orders = len(batches), set()
    for _ in range(6):
        found = [batches[i] for i in range(len(batches))]
        assert len(found) == count
        assert np.concatenate([x[:, 0] - 1 for x in found]).tolist() == batches.order.tolist()
        assert sorted(batches.order) == list(range(300))
        steps = [x.size if arrange == "similar" else np.count_nonzero(x) for x in found]
        assert max(steps) <= 100 and max(map(len, found)) <= 12
        assert max(map(np.count_nonzero, found)) <= batches.size
        assert np.mean(steps) > 75
        orders.add(tuple(batches.order))
        batches.on_epoch_end()
    assert len(orders) == (6 if shuffle else 1)


def test_a_batch_holds_as_many_samples_as_fit():
    batches = data.Batches([[1] * n for n in (3, 2, 1, 1, 1, 1, 5)], batch_size=3, max_steps=5)
    assert [len(batches[i]) for i in range(len(batches))] == [2, 3, 1, 1]


def test_a_sequence_beyond_the_budget_is_refused_unless_it_is_cut():
    with pytest.raises(ValueError, match=r"a sequence has 39 steps.*`limit=20`"):
        data.Batches(X, max_steps=20)
    assert data.Batches(X, max_steps=20, limit=20)[0].shape[1] == 20


def test_limit_cuts_the_targets_of_steps_but_not_labels():
    x, y = [[1, 2, 3], [4]], {"steps": [[5, 6, 7], [8]], "labels": [[1, 1, 1, 1], [2, 2]]}
    x, y, weights = data.Batches(x, y, [[1, 2, 3], [4]], limit=2, y_value=-1)[0]
    assert (x.tolist(), weights.tolist()) == ([[1, 2], [4, 0]], [[1, 2], [4, 0]])
    assert (y["steps"].tolist(), y["labels"].tolist()) == (
        [[5, 6], [8, -1]],
        [[1] * 4, [2, 2, -1, -1]],
    )


def test_generators_keep_their_first_sample():
    x, y = data.Batches((x for x in [[1], [2, 3]]), (y for y in [7, 8]))[0]
    assert (x.tolist(), y.tolist()) == ([[1, 0], [2, 3]], [7, 8])


@pytest.fixture
def table():
    pandas = pytest.importorskip("pandas")
    columns = {"user": list("bab"), "n": [1, 2, 3], "paid": [True, False, True], "x": [0.5, 1, 2]}
    return pandas.DataFrame(columns)


def test_a_group_is_a_sequence_of_its_other_columns(table):
    groups = table.groupby("user")
    assert data.pad(groups).values.tolist() == [[[2, 0, 1], [0, 0, 0]], [[1, 1, 0.5], [3, 1, 2]]]
    x, y = data.Batches(groups[["n", "paid"]], groups["paid"])[0]
    assert (x.dtype.kind, x[1].tolist()) == ("i", [[1, 1], [3, 1]])
    assert y.tolist() == [[False, False], [True, True]]
    assert data.pack(table.groupby("user", sort=False)["n"]).values.tolist() == [1, 3, 2]
    assert data.pad(own[["n", "paid"]] for _, own in groups).lengths.tolist() == [1, 2]


def test_text_and_missing_keys_are_named(table):
    with pytest.raises(TypeError, match="its column 'user' holds"):
        data.Batches(table.groupby("n"))
    table.loc[0, "user"] = None
    with pytest.raises(ValueError, match="1 rows whose key 'user' is missing"):
        data.Batches(table.groupby("user"))


def test_several_processes_make_the_same_batches(monkeypatch):
    monkeypatch.setattr("keras_seqops._backends.tracing.has_other_processes", lambda: True)
    first, second = (data.Batches(X, shuffle=True).order.tolist() for _ in range(2))
    assert first == second != sorted(first)
