"""An identity that reports an overflow on a CPU.

JAX reuses traces, so only the lowering knows whether a callback would end up in an export.
"""

from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from keras_seqops import _overflow
from keras_seqops._backends.jax import private
from keras_seqops._layout import Tensor

_watch = Primitive("seqops_watch")


def watched(counts: Tensor, limit: int, kind: str) -> Tensor:
    _overflow.note_traced(kind)
    return _watch.bind(counts, limit=limit, kind=kind)


def _loud(counts: Tensor, limit: int, kind: str) -> Tensor:
    def report(needed: np.ndarray) -> np.ndarray:
        _overflow.report(kind, limit, int(needed))

    # The result depends on the callback's, so that it is not optimized away.
    needed, flag = jax.lax.reduce_max(counts, range(counts.ndim)), jax.ShapeDtypeStruct((), bool)
    return counts + jax.lax.cond(
        needed > limit, lambda: jax.pure_callback(report, flag, needed), lambda: False
    ).astype(counts.dtype)


def _lower(context: Any, counts: Any, **options: Any) -> Any:
    if not private.runs_here_on_one_cpu(context):
        return [counts]
    return mlir.lower_fun(_loud, multiple_results=False)(context, counts, **options)


_watch.def_impl(lambda counts, **_: counts)
_watch.def_abstract_eval(lambda counts, **_: counts)
mlir.register_lowering(_watch, _lower)
batching.fancy_primitive_batchers[_watch] = lambda _, args, axes, **options: (
    _watch.bind(*args, **options),
    axes[0],
)
