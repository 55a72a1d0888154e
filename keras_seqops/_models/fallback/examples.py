"""Runs code on example data, to learn its shapes and what it does besides giving results."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback import hooks, packed_attention
from keras_seqops._models.fallback.refusals import raise_unless_refusal
from keras_seqops._models.fallback.samples import to_numpy
from keras_seqops._models.fallback.scopes import Isolated
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.rules.recurrent import has_batch_statistics

_FRAMEWORKS = {"keras", "keras_seqops", "jax", "jaxlib", "numpy", "tensorflow", "torch"}
_SIZE_NAMES = {"shape", "get_shape", "size", "numel", "len"}

Pick = Callable[[list[Tensor], Isolated], Sequence[Tensor]]


class Habits(NamedTuple):
    loss_count: int
    variables: list[keras.Variable]  # that it reads
    has_state: bool
    normalizes_batches: bool
    reads_width: bool
    attends: bool = False


def _run(subgraph: Subgraph, given: Sequence[np.ndarray], pick: Pick, how: Any) -> list[Any] | None:
    def function(tensors: list[Tensor]) -> Sequence[Tensor]:
        with Isolated(subgraph.layers()) as scope:
            return pick(subgraph(tensors), scope)

    try:
        pairs = zip(given, subgraph.operands, strict=True)
        with subgraph.watch.restored():
            return how(function, [_tensor(x, slot.dtype) for x, slot in pairs])
    except Exception as error:  # code fails in any way on data that it was not written for
        raise_unless_refusal(error)
        return None


def _tensor(x: np.ndarray, dtype: str) -> Tensor:
    return arrays.convert(np.full(x.shape, "a") if dtype == "string" else x.astype(dtype))


def shapes_of(subgraph: Subgraph, given: Sequence[np.ndarray]) -> list[tuple[int, ...]] | None:
    """None if the code fails."""
    found = _run(subgraph, given, lambda results, _: results, tracing.shapes_only)
    return found and [tuple(x.shape) for x in found]


def values_of(
    subgraph: Subgraph, given: Sequence[np.ndarray], pick: Pick
) -> list[np.ndarray] | None:
    found = _run(subgraph, given, pick, tracing.run_once)
    return found and list(map(to_numpy, found))


def habits_of(subgraph: Subgraph, given: Sequence[np.ndarray]) -> Habits:
    names, normalized, scopes = set[str](), [], list[Isolated]()

    def note(layer: keras.Layer, method: Any, args: Any, kwargs: Any) -> Any:
        normalized.append(kwargs.get("training"))
        return method(*args, **kwargs)

    def how(function: Callable[..., Any], tensors: list[Tensor]) -> Any:
        with hooks.handled(list(filter(has_batch_statistics, subgraph.layers())), note):
            return tracing.shapes_only(_names_read(names)(function), tensors)

    def pick(results: list[Tensor], scope: Isolated) -> list[Tensor]:
        scopes.append(scope)
        return results

    if _run(subgraph, given, pick, how) is None:
        return Habits(0, [], False, False, True)
    scope, reads_width = scopes[-1], not _SIZE_NAMES.isdisjoint(names)
    has_softmax = any(isinstance(x, keras.layers.Softmax) for x in subgraph.layers())
    attends = has_softmax or not names.isdisjoint(packed_attention.OPS)
    return Habits(
        len(scope.losses),
        [*scope.read.values()],
        bool(scope.kept()),
        any(normalized),
        reads_width,
        attends,
    )


@contextlib.contextmanager
def _names_read(names: set[str]) -> Iterator[None]:
    """Collects the names in all of the user's functions that run."""

    def note(frame: Any, event: str, _: Any) -> None:
        if event == "call":
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _FRAMEWORKS and package not in sys.stdlib_module_names:
                is_ours = package == "optree" or frame.f_code.co_filename.startswith("<")
                names.update(() if is_ours and package != "__main__" else frame.f_code.co_names)

    outer = sys.getprofile()
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(outer if callable(outer) else None)
