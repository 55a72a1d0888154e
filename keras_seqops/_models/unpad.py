"""The entry point."""

import contextlib
import warnings
from typing import Any

import keras

from keras_seqops._models import functional
from keras_seqops._models import inplace as in_place
from keras_seqops._models.graph.calls import has_graph
from keras_seqops._models.plan.account import predicts_under_xla
from keras_seqops._models.plan.options import Options
from keras_seqops._models.unpadded import UnpaddedModel, core_of

_TRAINING = "train_step test_step predict_step compute_loss compute_metrics fit evaluate predict"


def unpad(
    model: keras.Model,
    *,
    mask: str | dict[str, str] | None = None,
    lengths: str | dict[str, str] | None = None,
    value: float | dict[str, float] | None = None,
    size: int | dict[str, int] | tuple[int, ...] | None = None,
    inplace: bool = False,
    exact: bool = False,
) -> keras.Model:
    """Makes a model give each sequence the result that it gets alone, and skip the padding.

    The padding is found from the model's own `Embedding(mask_zero=True)` and `Masking` layers, or
    from one of `mask`, `lengths` and `value`. Each of those may be a dict by data input. Stock
    layers run on packed rows. All other code runs as it is written, on the cheapest form of the
    batch that a test shows to be right. A warning names each layer whose result may be wrong.

    Args:
        model: A built functional or `Sequential` model; with `inplace`, a subclassed one too.
        mask: The name of the input that is true on the real steps.
        lengths: The name of the input that counts them, for data padded at the end.
        value: Steps at either end whose features all equal this are padding. It may be NaN.
        size: The number of packed rows, or a dict of them by input. `fit`, `evaluate` and `predict`
            need none, and go beyond it for a fuller batch. Your own compiled function and an
            export save little without it, and there a batch that needs more rows raises an error
            where the backend can; elsewhere its cut sequences give NaN.
        inplace: Converts `model` itself, which keeps its class, optimizer and methods. It saves
            as the stock model. For a subclassed model, `mask` and `lengths` name a key of its
            dict of inputs. Without this, `model` is left as it is.
        exact: Trusts no test, so that code without a rule runs on each sequence at its own
            length. Where that cannot be done, as under XLA, it raises.

    Returns:
        `model`, if `inplace`. Otherwise a functional model with the same inputs, outputs and
        weights, compiled like `model` with a new optimizer, unless that has custom objects.
        Outputs with a time axis hold 0 in the padding and have a Keras mask.

    Example:

    >>> import keras, keras_seqops, numpy as np
    >>> model = keras.Sequential([
    ...     keras.Input((None, 1)),
    ...     keras.layers.Conv1D(1, 2, kernel_initializer="ones"),
    ...     keras.layers.GlobalAveragePooling1D(),
    ... ])
    >>> x = np.array([[[1.0], [2.0], [0.0], [0.0]]])
    >>> keras_seqops.unpad(model, value=0).predict(x, verbose=0)
    array([[3.]], dtype=float32)
    """
    _require_convertible(model, inplace)
    options = Options(mask, lengths, value, _by_name(model, size), exact)
    under_xla = predicts_under_xla(model)
    if inplace:
        call = in_place.convert(model, options)
        if isinstance(call, in_place.GraphCall):
            core_of(call.converted)._warn(under_xla)
        return model
    result = functional.converted(model, options)
    core_of(result)._warn(under_xla)
    _warn_of_lost_parts(model)
    if model.compiled:
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # a custom loss
            result.compile_from_config(model.get_compile_config())
    return result


def _require_convertible(model: Any, inplace: bool) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"`unpad` takes a Keras model; received {type(model).__name__}. For one layer, use "
            "`keras_seqops.layers.PerSequence`."
        )
    if isinstance(model, keras.Sequential) and not getattr(model, "outputs", None):
        raise ValueError(
            f"`unpad` needs a built model, and {model.name!r} is not. Start it with `keras.Input`."
        )
    earlier = in_place.call_of(model)
    has_own_call = "call" in (earlier.before if earlier else vars(model))
    if not inplace and (has_own_call or not has_graph(model)):
        raise TypeError(
            f"{type(model).__name__} is subclassed, or has a `call` of its own, so `unpad` cannot "
            "copy it. Pass `inplace=True`."
        )


def _by_name(model: keras.Model, size: Any) -> Any:
    """`Batches` gives a tuple of sizes for a tuple of inputs."""
    if not isinstance(size, (tuple, list)):
        return size
    names = [x.name for x in model.inputs] if has_graph(model) else list(map(str, range(len(size))))
    if len(size) != len(names):
        raise ValueError(f"`size` must have an entry for each of the {len(names)} inputs.")
    return dict(zip(names, size, strict=True))


def _warn_of_lost_parts(model: keras.Model) -> None:
    kind = type(model)
    lost = [
        f"`{name}`"
        for name in _TRAINING.split()
        if not issubclass(kind, UnpaddedModel)
        and getattr(kind, name, None) is not getattr(keras.Model, name, None)
    ]
    if getattr(model, "preprocessor", None) is not None:
        lost.append("preprocessor")
    if lost:
        warnings.warn(
            f"`unpad` returns a new model, without the {', '.join(lost)} of {kind.__name__}. To "
            "keep them, pass `inplace=True`.",
            stacklevel=3,
        )
