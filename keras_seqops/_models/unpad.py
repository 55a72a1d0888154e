"""The entry point."""

from typing import Any

import keras

from keras_seqops._models import old_files  # noqa: F401  (registers what they need)
from keras_seqops._models.converted import convert
from keras_seqops._models.copies import on_same_layers
from keras_seqops._models.graph.calls import has_graph, is_converted, stock_of
from keras_seqops._models.plan.options import Options


def unpad(
    model: keras.Model,
    *,
    mask: str | dict[str, str] | None = None,
    lengths: str | dict[str, str] | None = None,
    value: float | dict[str, float | None] | None = None,
    size: int | dict[str, int] | tuple[int, ...] | None = None,
    inplace: bool = False,
    exact: bool = False,
) -> keras.Model:
    """Makes a model give each sequence the result that it gets alone, and skip the padding.

    The padding is found from the model's own `Embedding(mask_zero=True)` and `Masking` layers, or
    from one of `mask`, `lengths` and `value`. Each of those may be a dict by data input, with
    None for an input that has no padding. Stock layers run on packed rows. All other code runs as
    it is written, on the cheapest form of the batch that its ops show to be right.

    Args:
        model: A built model. In a subclassed one, the options name a key of its dict of inputs,
            or a place in its list. If it is converted already, the options are replaced.
        mask: The name of the input that is true on the real steps.
        lengths: The name of the input that counts them, for data padded at the end.
        value: Steps at either end whose features all equal this are padding. It may be NaN.
        size: The number of packed rows, or a dict of them by input. `fit`, `evaluate` and `predict`
            need none, and go beyond it for a fuller batch. Your own compiled function and an
            export save little without it, and there a batch that needs more rows raises an error
            where the backend can; elsewhere its cut sequences give NaN.
        inplace: Converts `model` itself. Without this, `model` is left as it is.
        exact: Runs all code without a rule on each sequence at its own length, whatever its ops.

    Returns:
        `model`, if `inplace`. Otherwise a model of its class on the same layers, compiled alike
        with an optimizer of its own. Either stays converted when it is saved, copied or cloned.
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
    _require_convertible(model)
    padding = {"mask": mask, "lengths": lengths, "value": value}
    is_checked = True
    if is_converted(model) and all(setting is None for setting in padding.values()):
        padding, is_checked = model._unpad_options.padding, model._unpad_options.is_checked
    options = Options(**padding, size=_by_name(model, size), exact=exact, is_checked=is_checked)
    return convert(model if inplace else on_same_layers(model), options)


def _require_convertible(model: keras.Model) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"`unpad` takes a Keras model; received {type(model).__name__}. For one layer, use "
            "`keras_seqops.layers.PerSequence`."
        )
    if isinstance(model, keras.Sequential) and not model.built:
        raise ValueError(
            f"`unpad` needs a built model, and {model.name!r} is not. Start it with `keras.Input`."
        )


def _by_name(model: keras.Model, size: Any) -> Any:
    """`Batches` gives a tuple of sizes for a tuple of inputs."""
    if not isinstance(size, (tuple, list)):
        return size
    names = (
        [x.name for x in model.inputs]
        if has_graph(stock_of(model))
        else list(map(str, range(len(size))))
    )
    if len(size) != len(names):
        raise ValueError(f"`size` must have an entry for each of the {len(names)} inputs.")
    return dict(zip(names, size, strict=True))
