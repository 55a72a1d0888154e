"""Records ops from a jaxpr, with the functions that it calls inlined."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from keras_seqops._backends import base
from keras_seqops._backends.base.reading import Code, Spec
from keras_seqops._backends.jax import meanings
from keras_seqops._layout import Tensor
from keras_seqops._symbols import mixing
from keras_seqops._symbols.trace import Meaning, Node, Ref

_CALLS = {"jit", "pjit", "closed_call", "core_call", "remat", "remat2", "checkpoint"}

_opaque = core.Primitive("keras_seqops_opaque")
_opaque.multiple_results = True
_opaque.def_abstract_eval(lambda *_, number, specs: [jax.core.ShapedArray(*x) for x in specs])


class Reader(base.Reader):
    is_blind = False

    def __init__(self) -> None:
        super().__init__()
        self._meanings: list[tuple[str, Meaning]] = []
        self._reads_gradients = True

    def read(
        self, code: Code, specs: Sequence[Spec], examples: Callable[[], list[np.ndarray]]
    ) -> None:
        traced = jax.make_jaxpr(lambda *xs: code(list(xs)))(
            *(jax.ShapeDtypeStruct(*x) for x in specs)
        )
        self.trace.inputs = [Ref(object(), shape) for shape, _ in specs]
        self.trace.outputs = self._inlined(traced, self.trace.inputs)

    def opaque(
        self, name: str, meaning: Meaning, inputs: Sequence[Tensor], specs: Sequence[Spec]
    ) -> list[Tensor]:
        self._meanings.append((name, meaning))
        own = tuple((shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, dtype in specs)
        return _opaque.bind(*inputs, number=len(self._meanings) - 1, specs=own)

    def _inlined(self, jaxpr: Any, inputs: Sequence[Ref]) -> list[Ref]:
        constants, jaxpr = getattr(jaxpr, "consts", []), getattr(jaxpr, "jaxpr", jaxpr)
        refs = dict(zip(jaxpr.invars, inputs, strict=True))
        refs |= zip(jaxpr.constvars, map(self._constant, constants), strict=True)

        def ref(x: Any) -> Ref:
            return self._constant(x.val) if isinstance(x, core.Literal) else refs[x]

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(ref, equation.invars)))
            refs |= zip(equation.outvars, results, strict=True)
        return list(map(ref, jaxpr.outvars))

    def _constant(self, x: Any) -> Ref:
        is_key = jax.dtypes.issubdtype(getattr(x, "dtype", float), jax.dtypes.extended)
        if isinstance(x, jax.core.Tracer) or is_key:
            return self.trace.weights(id(x), x.shape)
        return self.trace.constant(x)

    def _equation(self, equation: Any, inputs: list[Ref]) -> list[Ref]:
        name, options = equation.primitive.name, equation.params
        outputs = [Ref(object(), tuple(x.aval.shape)) for x in equation.outvars]
        if name in _CALLS:
            return self._inlined(options.get("jaxpr") or options["call_jaxpr"], inputs)
        if name in ("custom_jvp_call", "custom_vjp_call"):
            return self._with_gradients(equation, inputs)
        if name == "scan":
            return self._unrolled(options, inputs, outputs)
        if name == "cond":
            branches = [self._inlined(branch, inputs[1:]) for branch in options["branches"]]
            return [
                self.trace.add("select", meanings.SELECT, [inputs[0], *parts], y.shape)
                for y, *parts in zip(outputs, *branches, strict=True)
            ]
        if equation.primitive is _opaque:
            name, meaning = self._meanings[options["number"]]
        elif name == "iota":
            shape, axis = options["shape"], options["dimension"]
            inputs = [self.trace.constant(np.indices(shape, sparse=True)[axis])]
            meaning = meanings.SAME
        else:
            meaning = meanings.of(equation, outputs)
        self.trace.nodes.append(Node(name, meaning, inputs, outputs))
        return outputs

    def _with_gradients(self, equation: Any, inputs: list[Ref]) -> list[Ref]:
        inner = equation.params["call_jaxpr"]
        results, names = self._inlined(inner, inputs), [x.primitive.name for x in inner.eqns]
        kinds = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
        floats = [i for i, x in enumerate(kinds) if "float" in x.dtype.name]
        floats = [i for i in floats if i >= equation.params.get("num_consts", 0)]
        if not (floats and self._reads_gradients) or names == [meanings.CUDNN_ATTENTION]:
            return results

        def backward(*xs: Tensor) -> list[Tensor]:
            def forward(*chosen: Tensor) -> list[Tensor]:
                given = dict(enumerate(xs)) | dict(zip(floats, chosen, strict=True))
                found = meanings.bound(equation, *given.values())
                return [y for y in found if "float" in y.dtype.name]

            ys, pull_back = jax.vjp(forward, *(xs[i] for i in floats))
            return list(pull_back(ys))

        self._reads_gradients = False
        gradients = self._inlined(jax.make_jaxpr(backward)(*kinds), inputs)
        self._reads_gradients = True

        pairs = [x for i, own in zip(floats, gradients, strict=True) for x in (inputs[i], own)]
        return [
            self.trace.add("custom gradient", Meaning(mixing.with_gradients), [y, *pairs], y.shape)
            for y in results
        ]

    def _unrolled(
        self, options: dict[str, Any], inputs: list[Ref], outputs: list[Ref]
    ) -> list[Ref]:
        fixed, count = options["num_consts"], options["num_carry"]
        state, turns = inputs[fixed : fixed + count], {}
        for t in range(options["length"])[:: -1 if options["reverse"] else 1]:
            step = Meaning(lambda x, t=t: x[t])
            given = [
                self.trace.add("step", step, [x], (x.shape or ())[1:])
                for x in inputs[fixed + count :]
            ]
            results = self._inlined(options["jaxpr"], [*inputs[:fixed], *state, *given])
            state, turns[t] = results[:count], results[count:]
        stack = Meaning(lambda *xs: np.stack(xs))
        return state + [
            self.trace.add("stack", stack, [turns[t][i] for t in sorted(turns)], y.shape)
            for i, y in enumerate(outputs[count:])
        ]
