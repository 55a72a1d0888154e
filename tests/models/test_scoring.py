"""Losses and metrics give what the stock ones give on the real steps laid end to end."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import losses, metrics
from keras import ops as ko

from tests.frameworks import BACKEND, IS_OLDEST_KERAS, needs_autodiff, numpy, once_per_backend, only
from tests.models.alone import floats, pad, randomize, real_steps, run_alone
from tests.models.test_architectures import converted
from tests.models.test_own_code import model_of

pytestmark = [needs_autodiff, once_per_backend, pytest.mark.sample(3)]

LENGTHS, CLASSES = [1, 7, 0, 4], 3
MASK = real_steps(LENGTHS, 8, "pre")
X = floats(LENGTHS, 4)
RNG = np.random.default_rng(0)
NUMBERS = [RNG.integers(CLASSES, size=n) for n in LENGTHS]
TARGETS = {
    "numbers": NUMBERS,
    "one hot": [np.eye(CLASSES, dtype="float32")[y] for y in NUMBERS],
    "reals": [np.float32(RNG.uniform(0.1, 0.9, (n, CLASSES))) for n in LENGTHS],
}
WEIGHTS = [np.float32(RNG.uniform(0.5, 2, n)) for n in LENGTHS]
ARGUMENTS = {
    **dict.fromkeys(["PrecisionAtRecall", "RecallAtPrecision"], (0.5,)),
    **dict.fromkeys(["SensitivityAtSpecificity", "SpecificityAtSensitivity"], (0.5,)),
    **dict.fromkeys(["MeanIoU", "OneHotMeanIoU"], (CLASSES,)),
    **dict.fromkeys(["IoU", "OneHotIoU"], (CLASSES, [0, 2])),
    **dict.fromkeys(["TopKCategoricalAccuracy", "SparseTopKCategoricalAccuracy"], (2,)),
}
OPTIONS = {
    "MeanIoU": {"sparse_y_pred": False},
    "IoU": {"sparse_y_pred": False},
    "R2Score": {"num_regressors": int(BACKEND == "torch")},  # which cannot be traced
    "F1Score": {"average": "macro"},
    "FBetaScore": {"average": "weighted"},
}


def stock_kinds(module, base, but):
    found = {name: x for name, x in vars(module).items() if isinstance(x, type)}
    return sorted(name for name, x in found.items() if issubclass(x, base) and name not in but)


def target_for(name):
    if name.startswith("Sparse") or name in (
        "IoU",
        "MeanIoU",
        "CategoricalGeneralizedCrossEntropy",
    ):
        return "numbers"
    return "reals" if name.startswith(("Mean", "R2", "Root", "Pearson", "Concord")) else "one hot"


def tagger(name=""):
    return randomize(model_of(kl.Dense(CLASSES, "sigmoid" if "Binary" in name else "softmax")))


def garbage(rows):
    return pad(rows, MASK, np.nan if rows[0].dtype.kind == "f" else 50256)


def evaluated(model, y, weights=None, **options):
    ours = converted(model, value=0)
    ours.compile(**options)
    return ours.evaluate(
        pad(X, MASK), y, sample_weight=weights, batch_size=2, verbose=0, return_dict=True
    )


def end_to_end(model):
    return numpy(model(np.concatenate(X)[None]))[0]


@pytest.mark.parametrize(
    "name", stock_kinds(metrics, metrics.Metric, ["Metric", "Mean", "Sum", "MeanMetricWrapper"])
)
def test_each_stock_metric(name):
    def make(label):
        return getattr(metrics, name)(*ARGUMENTS.get(name, ()), **OPTIONS.get(name, {}), name=label)

    model, y = tagger(name), TARGETS[target_for(name)]
    own = {"metrics": [make("plain")], "weighted_metrics": [make("weighted")]}
    found = evaluated(model, garbage(y), garbage(WEIGHTS), loss=lambda _, y: 0 * y[..., 0], **own)
    for label, weights in ("plain", None), ("weighted", np.concatenate(WEIGHTS)):
        stock = make(label)
        if weights is not None and not isinstance(stock, metrics.Mean) and "Score" not in name:
            weights = (
                weights
                if target_for(name) == "numbers" or "OneHot" in name
                else np.repeat(weights[:, None], CLASSES, 1)
            )
        stock.update_state(np.concatenate(y), end_to_end(model), weights)
        assert found[label] == pytest.approx(float(stock.result()), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", stock_kinds(losses, losses.Loss, ["Loss", "CTC", "Circle"]))
def test_each_stock_loss(name):
    model, y, loss = tagger(name), TARGETS[target_for(name)], getattr(losses, name)()
    is_global = name in ("Dice", "Tversky")  # one number for a whole batch
    weights = None if is_global else WEIGHTS
    ours = converted(model, value=0)
    ours.compile(loss=loss)
    found = ours.evaluate(
        pad(X, MASK),
        garbage(y),
        sample_weight=weights and garbage(weights),
        batch_size=4 if is_global else 2,
        verbose=0,
    )
    expected = loss(np.concatenate(y), end_to_end(model), weights and np.concatenate(weights))
    assert found == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize(
    "head",
    [
        lambda x: x[..., 0],
        lambda x: kl.Reshape((-1, 2, 2))(x),
        lambda x: ko.swapaxes(x, 1, 2),
    ],
)
def test_outputs_of_any_rank_and_with_channels_first(head):
    model = model_of(head)
    y = numpy(model(pad(X, MASK, np.nan))) * 3
    found = evaluated(model, y, loss="mse", metrics=["mae"])
    errors = 2 * end_to_end(model)
    assert found == pytest.approx({"loss": (errors**2).mean(), "mae": abs(errors).mean()}, rel=1e-4)


def test_a_loss_whose_classes_are_the_steps():
    model, loss = (
        model_of(lambda x: x[..., 0]),
        losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    ours = converted(model, value=0)
    ours.compile(loss=loss)
    found = ours.evaluate(pad(X[:2], MASK[:2]), np.int32([7, 3]), verbose=0)
    alone = [loss(np.int32([i]), x[None, :, 0]) for i, x in zip((0, 2), X, strict=False)]
    assert found == pytest.approx(np.mean(numpy(alone)), rel=1e-4)


def test_several_outputs_each_have_their_own_mean():
    x = keras.Input((None, 4))
    model = keras.Model(
        x, {"steps": kl.Identity(name="steps")(x), "all": kl.GlobalMaxPooling1D(name="all")(x)}
    )
    y = {"steps": pad([0 * x for x in X], MASK, np.nan), "all": np.zeros((4, 4), "float32")}
    found = evaluated(
        model, y, loss={"steps": "mse", "all": "mae"}, loss_weights={"steps": 2, "all": 3}
    )
    steps, each = (
        (np.concatenate(X) ** 2).mean(),
        sum(abs(x.max(0)).mean() for x in X if len(x)) / 4,
    )
    assert found == pytest.approx(
        {"loss": 2 * steps + 3 * each, "steps_loss": steps, "all_loss": each}, rel=1e-4
    )


@pytest.mark.parametrize("by", ["sequence", "class", "ignoring"][: 3 - IS_OLDEST_KERAS])
def test_weights_by_sequence_or_by_class_and_an_ignored_class(by):
    model, y = tagger(), np.concatenate(NUMBERS)
    each = -np.log(end_to_end(model)[np.arange(len(y)), y])
    ours = converted(model, value=0)
    ours.compile(
        keras.optimizers.SGD(0.0),
        losses.SparseCategoricalCrossentropy(ignore_class=1 if by == "ignoring" else None),
    )
    options, expected = {
        "sequence": (
            {"sample_weight": np.float32([1, 2, 3, 4])},
            (each * np.repeat([1, 2, 3, 4], LENGTHS)).mean(),
        ),
        "class": (
            {"class_weight": {0: 1.0, 1: 5.0, 2: 1.0}},
            (each * np.where(y == 1, 5, 1)).mean(),
        ),
        "ignoring": ({}, each[y != 1].mean()),
    }[by]
    history = ours.fit(pad(X, MASK), garbage(NUMBERS), batch_size=2, verbose=0, **options).history
    assert history["loss"] == [pytest.approx(expected, rel=1e-4)]


def test_the_users_own_keep_their_shapes_and_see_repeats_of_real_steps():
    class Largest(metrics.Metric):
        def __init__(self):
            super().__init__(name="largest")
            self.value = self.add_variable((), "zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            assert (len(y_pred.shape), len(sample_weight.shape)) == (3, 2)
            self.value.assign(ko.maximum(self.value, ko.max(ko.abs(y_true - y_pred))))

        def result(self):
            return self.value + 0

    def each_step(y_true, y_pred):
        return ko.sum(ko.abs(y_true - y_pred), axis=2)

    def worst_step(y_true, y_pred):
        return ko.max(each_step(y_true, y_pred), axis=1)

    ours = converted(model_of(kl.Identity()), value=0)
    ours.compile(loss=each_step, metrics=[Largest(), each_step, worst_step])
    x, mask = [x for x in X if len(x)], MASK[MASK.any(1)]
    found = ours.evaluate(
        pad(x, mask), pad([0 * x for x in x], mask, 99), batch_size=2, verbose=0, return_dict=True
    )
    errors = abs(np.concatenate(x))
    expected = {"largest": errors.max(), "worst_step": np.mean([abs(x).sum(1).max() for x in x])}
    expected["loss"] = expected["each_step"] = errors.sum(1).mean()
    assert found == pytest.approx(expected, rel=1e-4)


TOGETHER = {
    "mean": (lambda e: ko.mean(e * e), lambda es: np.mean(np.square(np.concatenate(es)))),
    "root": (
        lambda e: ko.sqrt(ko.mean(e * e)),
        lambda es: np.mean(np.square(np.concatenate(es))) ** 0.5,
    ),
    "sum": (lambda e: ko.sum(e * e), lambda es: np.square(np.concatenate(es)).sum()),
    "mean of sums": (
        lambda e: ko.mean(ko.sum(e, (1, 2))),
        lambda es: np.mean([e.sum() for e in es]),
    ),
    "for each": (lambda e: ko.mean(e, (1, 2)), lambda es: np.mean([e.mean() for e in es])),
    "median": (
        lambda e: ko.median(e[..., 0], 1),
        lambda es: np.mean([np.median(e[:, 0]) for e in es]),
    ),
}


@pytest.mark.parametrize("name", TOGETHER)
def test_the_users_own_function_that_takes_the_steps_together(name):
    function, plain = TOGETHER[name]

    def overall(y_true, y_pred):
        return function(y_pred - y_true)

    x, mask = [x for x in X if len(x)], MASK[MASK.any(1)]
    ours = converted(model_of(kl.Identity()), value=0)
    ours.compile(loss=overall, metrics=[overall])
    found = ours.evaluate(pad(x, mask), pad([0 * x + 1 for x in x], mask, 99), verbose=0)
    assert found == pytest.approx([plain([own - 1 for own in x])] * 2, rel=1e-4)


def test_such_a_mean_trains_and_does_not_depend_on_the_batches():
    ours = converted(
        model_of(kl.Dense(1, use_bias=False, kernel_initializer="ones"), shape=(None, 1)), value=0
    )
    ours.compile(keras.optimizers.SGD(1.0), lambda y, p: ko.mean(p - y))
    x = np.float32([[[6], [0], [0]], [[1], [2], [3]]])
    assert ours.evaluate(x, 0 * x, batch_size=1, verbose=0) == pytest.approx(3)
    ours.fit(x, 0 * x, verbose=0)
    assert ours.get_weights()[0].item() == pytest.approx(1 - 3)


def test_the_users_own_loss_with_channels_first():
    model = model_of(lambda x: ko.swapaxes(x, 1, 2))
    found = evaluated(model, np.zeros((4, 4, 8)), loss=lambda y, p: ko.sum(ko.abs(y - p), 1))
    assert found["loss"] == pytest.approx(abs(np.concatenate(X)).sum(1).mean(), rel=1e-4)


@pytest.mark.parametrize("side", ["post", "pre"])
def test_ctc_gives_each_sequence_its_loss_alone(side):
    model, x = randomize(model_of(kl.Conv1D(4, 3, 2, "same"), kl.Dense(5))), floats([9, 14, 6], 4)
    labels = [np.int32([1, 2]), np.int32([3, 1, 4]), np.int32([2])]
    ours = converted(model, value=0)
    ours.compile(loss=losses.CTC())
    found = ours.evaluate(
        pad(x, real_steps([9, 14, 6], 16, side)),
        pad(labels, real_steps([2, 3, 1], 4)),
        batch_size=2,
        verbose=0,
    )
    alone = [
        losses.CTC()(y[None], run_alone(model, x)[0][None]) for x, y in zip(x, labels, strict=True)
    ]
    assert found == pytest.approx(np.mean(numpy(alone)), rel=1e-4)


@only("tensorflow")
def test_cross_entropy_takes_the_logits_from_behind_the_softmax():
    model = model_of(
        kl.Dense(2, "softmax", kernel_initializer=keras.initializers.Constant([[0, 8.0]] * 4))
    )
    ours = converted(model, value=0)
    ours.compile(loss="sparse_categorical_crossentropy")
    assert ours.evaluate(
        np.float32([[[1] * 4, [0] * 4]]), np.zeros((1, 2)), verbose=0
    ) == pytest.approx(32)


def test_a_target_without_a_step_for_each_is_refused_before_any_weight_changes():
    ours = converted(model := tagger(), value=0)
    ours.compile("sgd", "mse")
    before = model.get_weights()
    with pytest.raises(Exception, match="needs a target for each step"):
        ours.fit(pad(X, MASK), np.ones((4, 5, CLASSES)), verbose=0)
    np.testing.assert_array_equal(model.get_weights()[0], before[0])


def test_a_copy_scales_its_loss_like_the_stock_model():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = tagger()
    finally:
        keras.config.set_dtype_policy("float32")
    ours = converted(model, value=0)
    ours.compile("sgd", "categorical_crossentropy", metrics=[metrics.AUC()])
    assert isinstance(ours.optimizer, keras.optimizers.LossScaleOptimizer)
    y = TARGETS["one hot"]
    expected = losses.CategoricalCrossentropy()(np.concatenate(y), np.float32(end_to_end(model)))
    assert ours.train_on_batch(pad(X, MASK), garbage(y))[0] == pytest.approx(
        float(expected), rel=1e-2
    )


def test_outputs_with_and_without_steps_beside_a_regularizer_and_a_short_last_batch():
    x = keras.Input((None, 1))
    steps = kl.Dense(1, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L1(5.0))(x)
    ours = converted(keras.Model(x, [steps, kl.GlobalMaxPooling1D()(x)]), value=0)
    ours.compile(loss=["mae", "mae"])
    x = np.float32([[1, 1, 1], [2, 0, 0], [9, 0, 0]])[..., None]
    found = ours.evaluate(x, [0 * x, np.zeros((3, 1))], batch_size=2, verbose=0)
    assert found == pytest.approx([14 / 5 + 4 + 5, 14 / 5, 4])


def test_class_weights_by_output_are_refused():
    ours = converted(tagger(), value=0)
    ours.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match=r"one output.*\['tags'\].*`sample_weight`"):
        ours.fit(pad(X, MASK), garbage(NUMBERS), class_weight={"tags": {0: 2.0}}, verbose=0)


def test_without_keras_compiled_loss_it_raises(monkeypatch):
    ours = converted(tagger(), value=0)
    ours.compile(loss="mse")
    monkeypatch.delitem(vars(ours), "_compile_loss")
    with pytest.raises(AttributeError, match="_compile_loss"):
        ours.compute_loss(None, np.ones((4, 8, 3)), ours(pad(X, MASK)))


def test_in_place_too():
    model, y = tagger(), TARGETS["one hot"]
    stock = metrics.F1Score("macro")
    stock.update_state(np.concatenate(y), end_to_end(model))
    model.compile(loss="mse", metrics=[metrics.F1Score("macro")])
    found = converted(model, value=0, inplace=True).evaluate(pad(X, MASK), garbage(y), verbose=0)
    assert found[1] == pytest.approx(float(stock.result()), rel=1e-4)


def test_a_metric_of_the_users_stays_as_it_was():
    model = converted(keras.Sequential([keras.Input((None, 1)), kl.Identity()]), value=0)
    metric, x = keras.metrics.MeanAbsoluteError(), np.float32([[[1], [3]], [[2], [0]]])
    model.compile(loss="mse", metrics=[metric])
    names = set(vars(metric))
    assert model.evaluate(x, 0 * x, verbose=0)[1] == pytest.approx(2)
    assert (type(metric), set(vars(metric))) == (keras.metrics.MeanAbsoluteError, names)
