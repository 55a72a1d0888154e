"""The methods in which a converted model differs, whether it is a copy or converted in place.

Each takes the model, the method that it stands for, and that method's arguments.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_seqops._models.training import scoring
from keras_seqops._models.training.class_weights import WithClassWeights
from keras_seqops._models.training.inputs import Inputs, require_same_padding
from keras_seqops._models.training.sized import Sized
from keras_seqops.data import Batches

Override = Callable[..., Any]
# Matches a batch with the model's inputs. `like` is a real batch, if `x` holds something else.
Reader = Callable[[keras.Model, Any, Any], Inputs | None]


def overrides(read: Reader) -> dict[str, Override]:
    found: dict[str, Override] = {
        "compute_loss": scoring.compute_loss,
        "compute_metrics": scoring.compute_metrics,
    }
    for kind in "train", "test", "predict":
        found[f"make_{kind}_function"] = functools.partial(_make_function, kind, read)
    for name in "fit", "evaluate", "predict":
        found[name] = functools.partial(_with_checked_batches, read)
    found["fit"] = functools.partial(_with_class_weights, read, found["fit"])
    found["train_on_batch"] = functools.partial(_with_class_weights, read, _as_it_is)
    # The NumPy backend cannot train.
    return {name: function for name, function in found.items() if hasattr(keras.Model, name)}


def _make_function(
    kind: str, read: Reader, model: keras.Model, method: Any, force: bool = False
) -> Any:
    name = f"{kind}_function"
    if force or not isinstance(getattr(model, name), Sized):
        sized = Sized(model, kind, lambda twin: method.__func__(twin), lambda x: read(model, x, x))
        setattr(model, name, sized)
    return getattr(model, name)


def _as_it_is(model: keras.Model, method: Any, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


def _with_class_weights(
    read: Reader, run: Override, model: keras.Model, method: Any, *args: Any, **kwargs: Any
) -> Any:
    given = kwargs.get("class_weight")
    if not (isinstance(given, Mapping) and model.compiled):
        return run(model, method, *args, **kwargs)
    weights = tuple(sorted((int(label), float(weight)) for label, weight in given.items()))
    usual = model.make_train_function()
    model.train_function = usual.with_step(WithClassWeights(weights, lambda x: read(model, x, x)))
    try:
        return run(model, method, *args, **{**kwargs, "class_weight": None})
    finally:
        model.train_function = usual


def _with_checked_batches(
    read: Reader, model: keras.Model, method: Any, *args: Any, **kwargs: Any
) -> Any:
    for data in *args[:1], kwargs.get("x"), kwargs.get("validation_data"):
        if isinstance(data, Batches):
            check_batches(read, model, data)
    return method(*args, **kwargs)


def check_batches(read: Reader, model: keras.Model, batches: Batches) -> None:
    x = keras.utils.unpack_x_y_sample_weight(batches[0])[0]
    if inputs := read(model, batches._fills(), x):
        require_same_padding(inputs, inputs.given)
