"""`Packed` and `Padded` go wherever data with its offsets or lengths does. Layers forget calls."""

import keras
import numpy as np
import pytest

from keras_seqops import layers, ops
from tests import cases
from tests.frameworks import COMPILERS, assert_same, compiled, first, show, tensor
from tests.layers.test_harness import SEQUENCE_LAYERS
from tests.layers.test_models import LENGTHS, X, reloaded

pytestmark = pytest.mark.sample(8)

TAKE_PAIRS = [
    (name, layout)
    for name, op in SEQUENCE_LAYERS.items()
    for layout in cases.LAYOUTS[op]
    if layout in ("lengths", "offsets") and op not in ("sequence_expand", "sequence_concat")
]


@pytest.mark.parametrize(("name", "layout"), TAKE_PAIRS)
def test_in_ops_and_layers_through_saving(name, layout, tmp_path):
    case = cases.draw(SEQUENCE_LAYERS[name], layout, sized=True)
    arrays = [case.x, case.tensors.pop(layout), *case.tensors.values()]
    inputs = [keras.Input(a.shape[1:], dtype=a.dtype.name) for a in arrays]
    pair, others = (ops.Packed if layout == "offsets" else ops.Padded)(*inputs[:2]), inputs[2:]
    by_op = getattr(ops, case.op)(
        pair, **dict(zip(case.tensors, others, strict=True)), **case.options
    )
    by_layer = getattr(layers, name)(**case.options)([pair, *others] if others else pair)
    model = reloaded(keras.Model(inputs, [first(by_op), first(by_layer)]), tmp_path)
    case.tensors[layout] = arrays[1]
    assert_same(model(arrays), (case.values(case.x),) * 2, case.tolerance)


def describe(packed, padded):
    """Everything that takes a pair for its outline, or several pairs."""
    rows = layers.SequenceLast()(packed)
    return [
        ops.position_ids(packed),
        ops.segment_ids(packed),
        ops.sequence_expand(rows, packed),
        layers.SequenceExpand()([rows, packed]),
        ops.sequence_expand(rows, padded),
        ops.lengths_to_mask(padded),
        layers.SequenceLengths()(packed),
        layers.SequenceLengths()(padded),
        ops.sequence_concat([packed, packed]).offsets,
        layers.SequenceConcat()([packed, packed]).offsets,
        layers.SequenceConcat()([padded, padded.values]).lengths,
    ]


@pytest.mark.parametrize("compiler", ["eager", *[c for c in COMPILERS if c != "compile"]])
def test_a_pair_lends_its_shape(compiler, tmp_path):
    x, lengths = keras.Input((None,)), keras.Input((), dtype="int32")
    packed = layers.Pack()([x, lengths])
    outputs = [packed.values, *describe(packed, ops.Padded(x, lengths))]
    model = reloaded(keras.Model([x, lengths], outputs), tmp_path)
    inputs = tensor([np.array([[1, 2, 9], [3, 9, 9]], "float32"), np.array([2, 1], "int32")])
    values, *results = show_each(compiled(lambda *a: model(list(a)), compiler)(*inputs))
    spare = [0] * (len(values) - 3)
    assert results == [
        [0, 1, 0, *spare],
        [0, 0, 1, *[-1] * len(spare)],
        *[[2, 2, 3, *spare]] * 2,
        [[2, 2, 0], [3, 0, 0]],
        [[True, True, False], [True, False, False]],
        *[[2, 1]] * 2,
        *[[0, 4, 6]] * 2,
        [5, 4],
    ]


def show_each(tensors):
    return [show(x) for x in tensors]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda packed: ops.sequence_mask(packed), "takes no Packed data. `unpack`"),
        (lambda packed: layers.SequenceAlign()(packed), "takes padded data"),
        (lambda packed: ops.unpack(ops.Padded(X, LENGTHS)), "takes no Padded data"),
        (lambda packed: ops.sequence_pool(packed, offsets=packed.offsets), "`offsets` as well"),
        (lambda packed: ops.sequence_pool(packed, LENGTHS), "at most one"),
        (lambda packed: ops.sequence_expand(packed, size=2), "must be one tensor"),
        (lambda packed: ops.sequence_concat(packed), "must be a list"),
        (lambda packed: ops.diag(packed), "takes no Packed data"),
        (lambda packed: layers.SequenceConcat()([packed, X]), "received both"),
        (lambda packed: layers.SequencePool()(list(packed)), r"Packed\(values, offsets\)"),
    ],
)
def test_a_pair_in_the_wrong_place(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(ops.pack(X, LENGTHS))


def test_offsets_read_as_lengths_fail_at_construction():
    values, offsets = layers.Pack()([keras.Input((None, 2)), keras.Input((), dtype="int32")])
    with pytest.raises(ValueError, match=r"SequencePool.*not offsets.*packed=True"):
        layers.SequencePool()([keras.layers.Dense(3)(values), offsets])


def test_a_layer_has_no_memory_of_earlier_calls():
    expand = layers.SequenceExpand()
    x, mask = keras.Input(()), keras.Input((None,), dtype="int32")
    model = keras.Model([x, mask], expand([x, mask]))
    rows = np.array([7, 8], "float32")
    assert show(expand([rows, np.array([[2], [1]])])) == [[7, 7], [8, 0]]
    assert show(model([rows, np.array([[0], [0]])])) == [[0], [0]]


def test_a_mask_keyword_may_be_a_list():
    assert show(layers.SequenceLast()(X[:2, :, 0], mask=[[1, 1, 0], [1, 0, 0]])) == [2, 6]


def test_autocast_is_saved(tmp_path):
    x = keras.Input((None,), dtype="float16")
    model = keras.Model(x, layers.SequencePool("sum", dtype="float32", autocast=True)(x))
    assert show(reloaded(model, tmp_path)(np.full((1, 2), 60000, "float16"))) == [120000]
