"""A linear function whose transpose is given, so that each mode of autodiff gets its own form."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_seqops._layout import Tensor

_linear = Primitive("seqops_linear")


def linear(
    function: Callable[[list, list], Tensor],
    transpose: Callable[[list, Tensor], Sequence[Tensor]],
    constants: list,
    variables: list,
    like: Tensor,
) -> Tensor:
    """`function(constants, variables)`, which is only traced if it is not transposed."""
    count = len(constants)
    return _linear.bind(
        *constants,
        *variables,
        function=lambda *arrays: function(list(arrays[:count]), list(arrays[count:])),
        transpose=lambda arrays, dy: [*[None] * count, *transpose(list(arrays[:count]), dy)],
        like=jax.typeof(like),
    )


def _evaluate(*arrays: Tensor, function: Callable[..., Tensor], **_: Any) -> Tensor:
    return function(*arrays)


def _transpose(dy: Tensor, *arrays: Any, transpose: Callable[..., list], **_: Any) -> list:
    found = zip(arrays, transpose(arrays, ad.instantiate_zeros(dy)), strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for x, cotangent in found]


_linear.def_impl(_evaluate)
_linear.def_abstract_eval(lambda *_, like, **__: like)
mlir.register_lowering(_linear, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_transposes[_linear] = _transpose
ad.primitive_jvps[_linear] = lambda arrays, tangents, function, **_: jax.jvp(
    function, tuple(arrays), tuple(map(ad.instantiate_zeros, tangents))
)
batching.fancy_primitive_batchers[_linear] = lambda batch, arrays, axes, function, **_: (
    jax.vmap(function, tuple(axes), axis_size=batch.size)(*arrays),
    0,
)
