"""Records ops as torch dispatches them. Views need no record, since a tensor names its memory."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import torch

from keras_seqops._backends import base
from keras_seqops._backends.base.reading import Code, Spec
from keras_seqops._backends.torch import constants, lookups, meanings, private
from keras_seqops._backends.torch.arrays import Arrays
from keras_seqops._layout import Tensor
from keras_seqops._symbols import field, mixing
from keras_seqops._symbols.field import Unreadable
from keras_seqops._symbols.trace import Meaning, Node, Ref, elementwise

_HOST_READS = {"numpy", "tolist", "__array__", "__dlpack__", "__bool__", "item", "data_ptr"}
_COPIES = {"_to_copy", "clone"}
_LARGEST_CONSTANT = 2**22

arrays = Arrays()


def _require_known(*xs: field.Symbols) -> list[field.Symbols]:
    if not all(field.is_known(x).all() for x in xs):
        raise Unreadable("reads the values of a tensor in Python")
    return []


def _tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, (list, tuple, dict)):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [x for part in parts for x in _tensors_in(part)]
    return [tree] if isinstance(tree, torch.Tensor) else []


class Reader(base.Reader):
    is_blind = False

    def __init__(self) -> None:
        super().__init__()
        # By memory: that which the code made, and that of weights.
        self._made: Any = weakref.WeakKeyDictionary()
        self._weights: Any = weakref.WeakKeyDictionary()
        self._rules: dict[int, Any] = {}  # the custom gradients that were read
        self._is_paused = False
        self._ops = private.dispatch_mode(self._dispatch)

    def read(
        self, code: Code, specs: Sequence[Spec], examples: Callable[[], list[np.ndarray]]
    ) -> None:
        given = [_tensor(x, dtype) for x, (_, dtype) in zip(examples(), specs, strict=True)]
        self.trace.inputs = list(map(self._written, given))
        with torch.enable_grad(), _Functions(self), self._ops:
            results = code([x.clone() for x in given])
            results = [x.clone() for x in results]
        self.trace.outputs = list(map(self.ref, results))

    def opaque(
        self, name: str, meaning: Meaning, inputs: Sequence[Tensor], specs: Sequence[Spec]
    ) -> list[Tensor]:
        with self.paused():
            refs = list(map(self.ref, inputs))
            results = [_tensor(np.ones(shape, "float32"), dtype) for shape, dtype in specs]
            results = [x.clone() for x in results]  # the code may write to them
            self.trace.nodes.append(Node(name, meaning, refs, list(map(self._written, results))))
        return results

    def variable(self, x: keras.Variable, name: int) -> Tensor:
        if (value := private.value_of(x)) is None:
            return super().variable(x, name)
        with self.paused():
            self._weights[value.untyped_storage()] = "variable", name
        return value

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        outer, self._is_paused = self._is_paused, is_paused
        try:
            yield
        finally:
            self._is_paused = outer

    def ref(self, x: Any) -> Ref:
        """Of a tensor or a number that an op takes."""
        if not isinstance(x, torch.Tensor):
            return self.trace.constant(x)
        memory = x.untyped_storage()
        if memory in self._made:
            self._read_gradient_rule(x)
            return self._written(x)
        name = self._weights.get(memory)
        is_fixed = name is None and not (x.requires_grad or constants.has_changed(x))
        if is_fixed and x.numel() <= _LARGEST_CONSTANT:
            return self.trace.constant(x.detach().cpu().double().numpy())
        return self.trace.weights(
            (name or memory.data_ptr(), x.storage_offset()), x.shape, x.stride()
        )

    def _written(self, x: Tensor) -> Ref:
        memory = x.untyped_storage()
        key, width = self._made.setdefault(memory, (object(), x.element_size()))
        if width != x.element_size():
            raise Unreadable("works on the parts of complex numbers, or on bits")
        return Ref(key, tuple(x.shape), (memory.nbytes() // width, x.storage_offset(), x.stride()))

    def _read_gradient_rule(self, x: Tensor) -> None:
        rule = x.grad_fn
        if (
            not isinstance(rule, torch.autograd.function.BackwardCFunction)
            or id(rule) in self._rules
        ):
            return
        self._rules[id(rule)] = rule
        with torch.no_grad(), self.paused(False), self._ops:
            gradients = _tensors_in(rule.apply(x.clone()))
        weights = [getattr(source, "variable", None) for source, _ in rule.next_functions]
        of_weights = {weight.shape for weight in _tensors_in(weights)} - {x.shape}
        gradients = [each for each in gradients if each.shape not in of_weights]

        def function(y: field.Symbols, *gradients: field.Symbols) -> field.Symbols:
            return mixing.with_gradients(y, *(x for each in gradients for x in (each, each)))

        y = self._written(x)
        refs = [y, *map(self.ref, gradients)]
        self.trace.nodes.append(Node("custom gradient", Meaning(function), refs, [y]))

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        given = _tensors_in((args, kwargs))
        if self._is_paused or op.is_view or any(x.is_meta for x in given):
            return op(*args, **kwargs)
        with self.paused():
            return self._record(op, args, kwargs, given)

    def _record(self, op: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        name, named, written = private.described(op, args, kwargs)
        if name in _COPIES and (weight := self._large_weight(args[0])):
            result = op(*args, **kwargs)
            self._weights[result.untyped_storage()] = weight
            return result
        for x in given:
            if x.untyped_storage() in self._made:
                self._read_gradient_rule(x)
        # What lies outside the code, such as a buffer of a module, must stay as it is.
        copies = {
            id(x): x.clone() for x in _tensors_in(written) if x.untyped_storage() not in self._made
        }
        result = op(
            *(copies.get(id(x), x) for x in args),
            **{key: copies.get(id(x), x) for key, x in kwargs.items()},
        )
        results = _tensors_in(result)
        if any(x.is_meta for x in results) or torch.Tag.inplace_view in op.tags:
            return result
        if meanings.reads_values(op, name, given):
            self.on_host(given)
        meaning, operands = meanings.of(op, name, named, results)
        if (
            meaning.function is None
            and results
            and not written
            and torch.Tag.nondeterministic_seeded not in op.tags
        ):
            meaning = meaning._replace(run=functools.partial(_run, op, args, kwargs))
        if operands is None:
            operands = given
        refs = list(map(self.ref, operands))
        self.trace.nodes.append(Node(name, meaning, refs, list(map(self._written, results))))
        for x in copies.values():
            is_result = any(x is y for y in results)
            self.trace.updates += [self._written(x)] if is_result else refs
        return args[0] if args and id(args[0]) in copies and len(results) == 1 else result

    def _large_weight(self, x: Tensor) -> Hashable:
        """A name for its copy, which then needs no memory for its symbols."""
        name = self._weights.get(x.untyped_storage()) if x.numel() > mixing.LARGE else None
        return name and (
            name,
            x.storage_offset(),
            *(pair for pair in zip(x.shape, x.stride(), strict=True) if pair[0] > 1),
        )

    def on_host(self, tensors: Sequence[Tensor]) -> None:
        refs = list(map(self.ref, tensors))
        self.trace.nodes.append(Node("host read", Meaning(_require_known), refs, []))

    def function(self, function: Any, args: Any, kwargs: Any) -> Any:
        """What does not show as an op, or shows as another on each device."""
        name = getattr(function, "__name__", "")
        if self._is_paused or any(x.is_meta for x in _tensors_in(args)):
            return function(*args, **kwargs)
        if name in _HOST_READS:
            with self.paused():
                self.on_host(args[:1])
                return function(args[0].detach(), *args[1:], **kwargs)
        if name == "detach" and args[0].untyped_storage() in self._made:
            with self.paused():
                result = args[0].detach().clone()
                refs = [self.ref(args[0])], [self._written(result)]
            self.trace.nodes.append(Node(name, elementwise("stop_gradient"), *refs))
            return result
        if function is torch.nn.functional.one_hot and (count := (*args[1:], *kwargs.values())):
            return (args[0][..., None] == torch.arange(*count, device=args[0].device)).long()
        if function is torch.nn.functional.scaled_dot_product_attention:
            meaning, operands, shape = meanings.attention(*args, **kwargs)
            return self.opaque(name, meaning, operands, [(shape, arrays.dtype(operands[0]))])[0]
        with self.paused():
            lookups.check(function, args, kwargs)
        return function(*args, **kwargs)


class _Functions(torch.overrides.TorchFunctionMode):
    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self._reader = reader

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._reader.function(function, args, kwargs or {})


def _tensor(x: np.ndarray, dtype: str) -> Tensor:
    result = arrays.cast(arrays.convert(np.array(x)), dtype)
    return result.requires_grad_(result.is_floating_point())


def _run(op: Any, args: Any, kwargs: Any, *values: np.ndarray) -> list[np.ndarray]:
    """The op, with these values for its tensors."""
    remaining = iter(values)

    def filled(x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return list(map(filled, x))
        return torch.tensor(np.array(next(remaining))).to(x) if isinstance(x, torch.Tensor) else x

    results = op(*filled(args), **{name: filled(x) for name, x in kwargs.items()})
    return [x.detach().cpu().double().numpy() for x in _tensors_in(results)]
