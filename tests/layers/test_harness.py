"""One set of checks that every layer passes, in every form that it can be called in."""

import dataclasses
import inspect
import json

import keras
import numpy as np
import pytest

from keras_seqops import layers
from tests import cases
from tests.frameworks import (
    COMPILERS,
    assert_same,
    compiled,
    first,
    keras_mask,
    needs_autodiff,
    tensor,
    vjp,
)

pytestmark = pytest.mark.sample(8)

SEQUENCE_LAYERS = {"".join(word.title() for word in op.split("_")): op for op in cases.LAYOUTS}
LAYERS = [name for name in layers.__all__ if name != "PerSequence"]  # see tests/models
WITHOUT_MASK = ("sequence_first", "sequence_last", "sequence_pool", "pack")


@dataclasses.dataclass
class Use:
    """A layer with inputs, and what must come out."""

    name: str
    options: dict
    inputs: object
    expected: object
    input_mask: object = None
    expected_mask: object = None
    case: cases.Case | None = None

    def layer(self, **more):
        return getattr(layers, self.name)(**self.options, **more)

    @property
    def tolerance(self):
        return self.case.tolerance if self.case else 0

    @property
    def arrays(self):
        masks = [] if self.input_mask is None else [self.input_mask]
        return [*keras.tree.flatten(self.inputs), *masks]

    def apply(self, layer, arrays):
        """The layer's outputs. A last array gives the data a Keras mask, as a layer would."""
        arrays = list(arrays)
        if self.input_mask is not None:
            mask = arrays.pop()
            arrays[0] = self.attach([arrays[0], mask])
        return layer(keras.tree.pack_sequence_as(self.inputs, arrays))

    def __post_init__(self):
        self.attach = AttachMask(autocast=False)

    def model(self, layer):
        inputs = [
            keras.Input(
                batch_shape=(None,) * min(a.ndim, 1 + bool(self.case))
                + a.shape[1 + bool(self.case) :],
                dtype=a.dtype.name,
            )
            for a in self.arrays
        ]
        return keras.Model(inputs, self.apply(layer, inputs))


@keras.saving.register_keras_serializable("tests")
class AttachMask(keras.layers.Layer):
    def call(self, inputs):
        return keras.ops.reshape(inputs[0], keras.ops.shape(inputs[0]))

    def compute_mask(self, inputs, previous_mask):
        return inputs[1]

    def compute_output_spec(self, inputs):
        return keras.KerasTensor(inputs[0].shape, inputs[0].dtype)


def sequence_use(name, form):
    op = SEQUENCE_LAYERS[name]
    layout = {"keras mask": "left", "time-major": "lengths", "0/1 mask": "holes"}.get(form, form)
    axis = 0 if form == "time-major" else 1
    case = cases.draw(op, layout, 2, axis=axis, sized=True)
    where = next(case.tensors[key] for key in ("lengths", "mask", "offsets") if key in case.tensors)
    options = {**case.options, **({"packed": True} if form == "offsets" and op != "unpack" else {})}
    if form == "0/1 mask":
        where = keras.tree.map_structure(lambda mask: mask.astype("int32"), where)
    inputs, input_mask = [case.x, where], None
    if op == "sequence_concat":
        inputs = [
            list(pair) for pair in zip([case.x, case.tensors["middle"], case.x], where, strict=True)
        ]
        if form == "keras mask":
            inputs[0], input_mask = inputs[0]
    elif form == "keras mask":
        inputs, input_mask = [case.x], where
    if op == "sequence_slice":
        inputs += [case.tensors["start"], case.tensors["count"]]
    gives_values = op == "sequence_align" or (op, form) == ("sequence_truncate", "keras mask")
    expected = case.expected()[0] if gives_values else case.expected()

    expected_mask = None
    if op not in WITHOUT_MASK and axis == 1 and "packed" not in options:
        ones = dataclasses.replace(case, tensors=dict(case.tensors), options=dict(case.options))
        ones.options.pop("value", None)
        if op == "sequence_concat":
            ones.tensors["middle"] = np.ones_like(ones.tensors["middle"])
        if op in ("sequence_reverse", "sequence_shift", "sequence_softmax"):
            ones.options = {"axis": axis}
            ones.op = "sequence_mask"
        expected_mask = ones.values(np.ones_like(case.x))[..., 0] > 0
    inputs = inputs[0] if len(inputs) == 1 else inputs
    return Use(name, options, inputs, expected, input_mask, expected_mask, case)


def other_use(name, form):
    rng = np.random.default_rng(0)
    mask = np.array([[False, True, True], [True, False, False]])
    matrices = cases.numbers(rng, (2, 3, 2, 3), "float32")
    flat = rng.integers(0, 12, (2, 3)).astype("int32")
    coordinates = np.stack(np.unravel_index(flat, (3, 4)), -1).astype("int32")
    vectors = matrices[:, :, 0, 0]
    uses = {
        "SequenceLengths": ({}, matrices, np.array([2, 1], "int32"), mask, None),
        "Diag embed": ({"k": -1}, vectors, np.stack([np.diag(v, -1) for v in vectors]), mask, None),
        "Diag extract": ({"k": 1}, matrices, np.diagonal(matrices, 1, 2, 3), mask, mask),
        "Diag per step": (
            {"mode": "embed"},
            matrices[:, :, 0],
            np.where(np.eye(3), matrices[:, :, :1], np.float32(0)),
            mask,
            mask,
        ),
        "Ravel": ({"shape": (3, 4)}, coordinates, flat, mask, mask),
        "Unravel": ({"shape": (3, 4)}, flat, coordinates, mask, mask),
        "Unravel before time": (
            {"shape": (3, 4), "axis": 1},
            flat,
            coordinates.swapaxes(1, 2),
            mask,
            None,
        ),
    }
    return Use(name, *uses[f"{name} {form}".strip()])


def forms_of(name):
    layouts = cases.LAYOUTS[SEQUENCE_LAYERS[name]]
    forms = ["lengths", "holes", "0/1 mask", "time-major"] if "lengths" in layouts else []
    forms += ["keras mask"] if forms and name != "SequenceExpand" else []
    return forms + ["offsets"] * ("offsets" in layouts)


FORMS = [(name, form) for name in SEQUENCE_LAYERS for form in forms_of(name)] + [
    ("SequenceLengths", ""),
    *[("Diag", form) for form in ("embed", "extract", "per step")],
    ("Ravel", ""),
    ("Unravel", ""),
    ("Unravel", "before time"),
]
MAIN_FORMS = [
    (name, form) for name, form in FORMS if form not in ("holes", "0/1 mask", "time-major")
]


def make(name, form):
    return (sequence_use if name in SEQUENCE_LAYERS else other_use)(name, form)


def check(use, outputs):
    assert_same(outputs, use.expected, use.tolerance)
    mask = keras_mask(first(outputs))
    if use.expected_mask is None:
        assert mask is None
    else:
        assert_same(mask, use.expected_mask)


def test_every_layer_is_covered():
    assert {name for name, _ in FORMS} == set(LAYERS)


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_values_masks_and_shapes(name, form):
    use = make(name, form)
    check(use, use.apply(use.layer(), tensor(use.arrays)))
    symbolic = use.apply(
        use.layer(), [keras.KerasTensor(a.shape, a.dtype.name) for a in use.arrays]
    )
    expected = keras.tree.flatten(use.expected)
    assert [(y.shape, y.dtype) for y in keras.tree.flatten(symbolic)] == [
        (y.shape, y.dtype.name) for y in expected
    ]
    mask = keras_mask(first(symbolic))
    assert getattr(mask, "shape", None) == getattr(use.expected_mask, "shape", None)
    shapes = use.layer().compute_output_shape(keras.tree.map_structure(np.shape, use.inputs))
    assert shapes == (tuple(map(np.shape, expected)) if len(expected) > 1 else expected[0].shape)


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_in_a_saved_functional_model_under_mixed_precision(name, form, tmp_path):
    use = make(name, form)
    use.model(use.layer(dtype="mixed_float16")).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras", safe_mode=True)
    check(use, model(tensor(use.arrays)))


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(("name", "form"), MAIN_FORMS)
def test_compiled(name, form, compiler):
    use = make(name, form)
    layer = use.layer()
    use.apply(layer, tensor(use.arrays))  # builds the layers, which is not traceable
    function = compiled(lambda *arrays: use.apply(layer, arrays), compiler)
    assert_same(function(*tensor(use.arrays)), use.expected, use.tolerance)


@needs_autodiff
@pytest.mark.parametrize("name", SEQUENCE_LAYERS)
def test_gradient(name):
    use = make(name, "offsets" if name == "Unpack" else "lengths")
    x, *others = tensor(use.arrays)
    cotangent = use.case.cotangent()

    def function(x):
        rest = [x, *others[4:]] if name == "SequenceConcat" else []
        return use.apply(use.layer(), [x, *(others[:3] + rest if rest else others)])

    expected = use.case.expected_gradient(cotangent)
    assert_same(vjp(function, x, tensor(cotangent))[1], expected, 1e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_config_and_registration(name):
    use = make(*next(pair for pair in FORMS if pair[0] == name))
    layer = use.layer(name="mine")
    config = json.loads(json.dumps(layer.get_config()))
    assert type(layer).from_config(config).get_config() == layer.get_config()
    assert set(inspect.signature(type(layer).__init__).parameters) - {"self", "kwargs"} <= set(
        config
    )
    assert keras.saving.get_registered_name(type(layer)) == f"keras_seqops>{name}"
    assert all(part in type(layer).__doc__ for part in ("Call arguments:", "Example:"))


@pytest.mark.parametrize("name", SEQUENCE_LAYERS)
def test_a_second_argument_shows_the_list_form(name):
    layer, x = make(name, forms_of(name)[0]).layer(), np.ones((2, 3), "float32")
    for call in lambda: layer(x, np.array([1, 2])), lambda: layer(x, lengths=[1, 2]):
        with pytest.raises(TypeError, match=r"`layer\(\["):
            call()
