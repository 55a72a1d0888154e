"""Strings, for a model that has a preprocessor, as a keras-hub task does."""

from typing import Any

import keras
import numpy as np

_MASK = "padding_mask"


def is_text(x: Any) -> bool:
    """Whether `x` is a list, array or Series of strings, or a dict or tuple of those."""
    if isinstance(x, (dict, tuple)) and len(x):
        x = next(iter(x.values() if isinstance(x, dict) else x))
        if isinstance(x, (str, bytes)):
            return True
    is_column = isinstance(x, list) or len(getattr(x, "shape", ())) == 1
    return (
        is_column and not keras.ops.is_tensor(x) and isinstance(next(iter(x), None), (str, bytes))
    )


def preprocessor_of(model: keras.Model, name: str) -> Any:
    if getattr(model, "preprocessor", None) is None:
        raise TypeError(
            f"`{name}` holds strings, but {model.name!r} has no `preprocessor` for them."
        )
    return model.preprocessor


def preprocessed(model: keras.Model, x: Any) -> tuple[Any, dict[str, str]]:
    """The model's inputs as arrays, and for each input with a padding mask the name of that."""
    preprocessor = preprocessor_of(model, "x")
    if isinstance(x, dict):
        x = {name: list(part) for name, part in x.items()}
    else:
        x = tuple(map(list, x)) if isinstance(x, tuple) and is_text(x[0]) else list(x)
    inputs = keras.utils.unpack_x_y_sample_weight(preprocessor(x))[0]
    inputs = keras.tree.map_structure(lambda x: np.asarray(keras.ops.convert_to_numpy(x)), inputs)
    return inputs, {
        name: mask
        for mask in (inputs if isinstance(inputs, dict) else ())
        if mask.endswith(_MASK)
        for name, part in inputs.items()
        if name != mask
        and name.startswith(mask.removesuffix(_MASK))
        and part.shape[:2] == inputs[mask].shape
    }
