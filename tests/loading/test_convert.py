"""`pad`, `pack` and `to_list`, on the containers that users have."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from keras_seqops import data, ops
from tests import reference
from tests.frameworks import BACKEND, assert_same, once_per_backend, only, tensor

pytestmark = once_per_backend
LISTS = [[[1, 2], [3, 4]], [], [[5, 6]], [[7, 8], [9, 0], [1, 1]]]
ARRAYS = [np.array(steps, "float32").reshape(-1, 2) for steps in LISTS]
TYPE = pa.list_(pa.list_(pa.float32()))


def through_parquet():
    file = io.BytesIO()
    pd.DataFrame({"x": pd.Series(pa.array(LISTS, TYPE).to_pandas())}).to_parquet(file)
    return pd.read_parquet(file)["x"]


def ragged(rank):
    import tensorflow as tf

    return tf.ragged.constant(LISTS, "float32", ragged_rank=rank)


def nested(narrow):
    import torch

    if not narrow:
        return torch.nested.nested_tensor(list(map(torch.tensor, ARRAYS)), layout=torch.jagged)
    values, lengths = map(torch.tensor, reference.padded(ARRAYS, (2,), "float32", 4, 1, np.nan))
    return torch.nested.narrow(values, 1, 0, lengths.long(), layout=torch.jagged)


CONTAINERS = {
    "arrays": lambda: ARRAYS,
    "arrays and an empty list": lambda: [a if len(a) else [] for a in ARRAYS],
    "generator": lambda: iter(ARRAYS),
    "tensors": lambda: tensor(ARRAYS),
    "frames": lambda: [pd.DataFrame(a) for a in ARRAYS],
    "series": lambda: pd.Series(ARRAYS, index=[3, 2, 1, 0]),
    "series from parquet": through_parquet,
    "series on arrow": lambda: pd.Series(LISTS, dtype=pd.ArrowDtype(TYPE)),
    "arrow": lambda: pa.array(LISTS, pa.large_list(pa.list_(pa.float32(), 2))),
    "arrow, sliced": lambda: pa.array([[[9, 9]], *LISTS, None], TYPE)[1:-1],
    "arrow, chunked": lambda: pa.chunked_array([LISTS[:1], [[]], [], LISTS[2:]], TYPE),
    "padded": lambda: data.pad(ARRAYS, value=np.nan),
    "packed": lambda: data.pack(ARRAYS, size=9),
    **{
        "tensorflow": {"ragged": lambda: ragged(1), "ragged twice": lambda: ragged(2)},
        "torch": {"nested": lambda: nested(False), "nested with gaps": lambda: nested(True)},
    }.get(BACKEND, {}),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container(name):
    make = CONTAINERS[name]
    assert_same(data.pad(make(), value=-1), reference.padded(ARRAYS, (2,), "float32", 3, 1, -1))
    assert_same(data.pack(make(), size=7), reference.packed(map(list, ARRAYS), (2,), "float32", 7))


def test_lists_of_integers_stay_integers():
    assert_same(data.pad([[], [2**40]]).values, np.array([[0], [2**40]]))
    assert data.pad([]).values.shape == (0, 0)
    assert data.pack([[], []]).offsets.tolist() == [0, 0, 0]


def test_to_list_undoes_every_layout():
    values, lengths = data.pad(ARRAYS)
    left, mask = ops.sequence_align(values, lengths, padding="pre")
    for result in (
        data.to_list(values, lengths),
        data.to_list(values.swapaxes(0, 1), lengths[:, None], axis=0),
        data.to_list(left, mask=mask),
        data.to_list(ops.pack(values, lengths, size=8)),
        data.to_list(data.pad(ARRAYS)),
    ):
        assert_same(result, tuple(ARRAYS))


@only("torch")
def test_to_list_takes_tensors_that_need_a_gradient():
    x = tensor(np.ones((1, 2), "bfloat16")).requires_grad_()
    assert_same(data.to_list(x, [1]), (np.ones(1, "bfloat16"),))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: data.pad([[1], None]), r"`sequences\[1\]` must be a sequence"),
        (lambda: data.pad(pd.Series([[1], np.nan])), r"`sequences\[1\]` must be a sequence"),
        (lambda: data.pad(["ab", "c"]), "must be a sequence"),
        (lambda: data.pad([[1, None]]), "numbers only"),
        (lambda: data.pad(pd.DataFrame({"x": [[1]]})), "one column"),
        (lambda: data.pad(pa.array([[1], None])), "1 nulls"),
        (lambda: data.pad(pa.array([[1, None]])), "1 nulls"),
        (lambda: data.pad(pa.array([1, 2])), "column of lists"),
        (lambda: data.pad(pa.array([[[1], [1, 2]]])), "steps of one shape"),
        (lambda: data.pad([np.ones((2, 3)), np.ones((2, 4))]), "Time must be the first axis"),
        (lambda: data.pad([[1]], value=np.nan), "whole number"),
        (lambda: data.pad([[1], [1, 2]], size=1), "`size`, 1; received 2 in row 1"),
        (lambda: data.pack([[1], [1, 2]], size=2), "`size`, 2 rows; received 3"),
        (lambda: data.to_list([[1, 2]], [3]), "received 3 in row 0"),
        (lambda: data.to_list([1, 2], offsets=[0, 3]), "number of rows, 2"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
