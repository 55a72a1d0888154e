"""A function in two forms, one of which holds a custom call.

JAX reuses traces, so only the lowering knows whether the call would end up in an export or on
several devices. Derivatives and `vmap` take the portable form.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_seqops._backends.jax import private
from keras_seqops._layout import Tensor

Form = Callable[..., list[Tensor]]

_either = Primitive("seqops_either")
_either.multiple_results = True


def either(native: Form, portable: Form, *arrays: Tensor) -> list[Tensor]:
    return _either.bind(*arrays, native=native, portable=portable)


def _lower(context: Any, *arrays: Any, native: Form, portable: Form) -> Any:
    form = native if private.runs_here_on_one_cpu(context) else portable
    return mlir.lower_fun(form, multiple_results=True)(context, *arrays)


def _jvp(arrays: Any, tangents: Any, native: Form, portable: Form) -> Any:
    def bare(*arrays: Tensor) -> list[Tensor]:
        return jax.vjp(portable, *arrays)[0]  # uses up any custom_vjp, which would refuse a jvp

    return jax.jvp(bare, arrays, tuple(map(ad.instantiate_zeros, tangents)))


def _batched(batch: Any, arrays: Any, axes: Any, native: Form, portable: Form) -> Any:
    if all(axis is None for axis in axes):
        results = either(native, portable, *arrays)
        return results, [None] * len(results)
    results = jax.vmap(portable, tuple(axes), axis_size=batch.size)(*arrays)
    return results, [0] * len(results)


_either.def_impl(lambda *arrays, native, portable: native(*arrays))
_either.def_abstract_eval(lambda *avals, native, portable: jax.make_jaxpr(native)(*avals).out_avals)
mlir.register_lowering(_either, _lower)
ad.primitive_jvps[_either] = _jvp
batching.fancy_primitive_batchers[_either] = _batched
