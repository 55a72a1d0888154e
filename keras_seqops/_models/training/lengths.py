"""Carries the lengths that `Batches` knows through Keras's loops, to the model and its losses.

They travel inside `x`, since a batch has no other room. A step takes them out before the user's
code sees it, and notes which tensor each belongs to.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_seqops._layout import Tensor

_DATA, _LENGTHS = "keras_seqops_data", "keras_seqops_lengths"
_UNREACHED = (
    "The batches need their lengths, because {why}. But the step hands {whom} other tensors than "
    "those of the batch, whose lengths are not known. {cure}"
)
_thread = threading.local()


def joined(x: Any, lengths: dict[str, Any]) -> Any:
    """`lengths` has a key such as "x0" or "y1" for a leaf of `x` or `y`."""
    return {_DATA: x, _LENGTHS: lengths} if lengths else x


def split(x: Any) -> tuple[Any, dict[str, Tensor]]:
    is_joined = isinstance(x, dict) and _LENGTHS in x
    return (x[_DATA], x[_LENGTHS]) if is_joined else (x, {})


def like(part: Any, name: str, lengths: dict[str, Tensor]) -> Any:
    """The lengths in the structure of `part`, with None where there are none."""
    found = [lengths.get(f"{name}{i}") for i in range(len(keras.tree.flatten(part)))]
    return keras.tree.pack_sequence_as(part, found)


@contextlib.contextmanager
def _noted(**values: Any) -> Iterator[None]:
    outer = {name: getattr(_thread, name, None) for name in values}
    vars(_thread).update(values)
    try:
        yield
    finally:
        vars(_thread).update(outer)


def _by_tensor(part: Any, name: str, lengths: dict[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    pairs = [(x, lengths.get(f"{name}{i}")) for i, x in enumerate(keras.tree.flatten(part))]
    return pairs if any(own is not None for _, own in pairs) else []


def run_step(model: keras.Model, step: Callable[..., Any], *arguments: Any) -> Any:
    """The last argument is the batch."""
    *state, batch = arguments
    x, *others = batch if isinstance(batch, (tuple, list)) else [batch]
    x, lengths = split(x)
    if not lengths:
        return step(*arguments)
    inputs, targets = _by_tensor(x, "x", lengths), _by_tensor(others[:1], "y", lengths)
    with _noted(model=model, inputs=inputs, targets=targets):
        return step(*state, (x, *others))


@contextlib.contextmanager
def of_call(model: keras.Model, args: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Around a call of a converted model, whose arguments it gives without the lengths."""
    x, lengths = split(args[0] if args else None)
    inputs = _by_tensor(x, "x", lengths) if lengths else getattr(_thread, "inputs", None)
    known = None
    if inputs:
        by_identity = {id(tensor): own for tensor, own in inputs}
        leaves = keras.tree.flatten(x)
        is_foreign = any(id(leaf) not in by_identity for leaf in leaves if leaf is not None)
        if (is_foreign or not args) and model is getattr(_thread, "model", None):
            why = "a real step looks like padding, or the padding is not the model's `value`"
            cure = (
                "Pass one `value` that no real step holds, such as NaN, to `unpad` and `Batches`."
            )
            raise ValueError(_UNREACHED.format(why=why, whom="the model", cure=cure))
        known = keras.tree.map_structure(lambda leaf: by_identity.get(id(leaf)), x)
    if not inputs and of_inputs() is None:
        yield (x, *args[1:]) if args else ()
        return
    with _noted(inputs=None, known=known):
        yield (x, *args[1:]) if args else ()


def of_inputs() -> Any:
    """Like the first argument of the model that is being called, or None."""
    return getattr(_thread, "known", None)


def of_target(target: Tensor, has_steps: bool) -> Tensor:
    """None if `Batches` did not pad it. `has_steps` says that the output has padding of its own."""
    targets = getattr(_thread, "targets", None) or ()
    for tensor, lengths in targets:
        if tensor is target:
            return lengths
    padded = [tuple(tensor.shape[1:2]) for tensor, lengths in targets if lengths is not None]
    if not has_steps and tuple(getattr(target, "shape", ()))[1:2] in padded:
        cure = "Change the targets before `Batches` gets them."
        raise ValueError(_UNREACHED.format(why="targets are padded", whom="a loss", cure=cure))
    return None
