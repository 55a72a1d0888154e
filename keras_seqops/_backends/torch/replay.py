"""Repeats the torch calls of a function for equal shapes, without the Python between them.

A small step spends most of its time there, and `torch.compile` takes minutes and a C++ compiler.
"""

import collections
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import torch

from keras_seqops._layout import Tensor

_READS = {"item", "tolist", "numpy", "__array__", "data_ptr", "__dlpack__", "__bool__", "__int__"}
_READS |= {"__float__", "__index__", "equal", "allclose", "is_nonzero", "nonzero", "argwhere"}
_READS |= {"unique", "masked_select", "bincount"}
_RANDOM = "rand", "normal", "bernoulli", "dropout", "multinomial", "uniform"
_SHAPES_KEPT = 8
_thread = threading.local()


def is_recording() -> bool:
    """Then a value must not be read on the host, since the next call has another."""
    return getattr(_thread, "is_recording", False)


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: list[int]  # places among the values
    kwargs: dict[str, int]
    result: int
    done: list[int]  # the values that no later call takes


def _as_tuple(*parts: Any) -> tuple[Any, ...]:
    return parts


def _as_list(*parts: Any) -> list[Any]:
    return list(parts)


def _reads_values(name: str, given: list[Any]) -> bool:
    """Whether Python, or the shape of the result, gets to depend on them."""
    if name == "__getitem__":
        key = given[1] if isinstance(given[1], tuple) else given[1:]
        bounds = [n for x in key if isinstance(x, slice) for n in (x.start, x.stop)]
        return any(map(torch.is_tensor, bounds)) or any(
            torch.is_tensor(x) and x.dtype is torch.bool for x in key
        )
    if name in ("where", "repeat_interleave"):
        return len(given) == 1 if name == "where" else sum(map(torch.is_tensor, given)) > 1
    return name in _READS


def _target(name: str, args: Any, kwargs: Any, result: Any) -> Any:
    """The tensor that a call writes to, or None."""
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.startswith("_"))
    is_first = name == "__setitem__" or (is_in_place and bool(args) and result is args[0])
    return args[0] if is_first else kwargs.get("out")


class _Recording(torch.overrides.TorchFunctionMode):
    """A tensor is *live* if it may differ next time. Any other is computed only now."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.values: list[Any] = [None] * len(inputs)  # constants, and room for live tensors
        self.calls: list[_Call] = []
        self.is_repeatable = True
        self.writes: set[int] = set()  # the results of calls that matter without them
        self._unshaped: dict[int, Tensor] = {}
        self._live = {id(x): i for i, x in enumerate(inputs)}
        self._made = {id(x): x for x in inputs}  # so that no identity comes twice

    def _is_live(self, x: Any) -> bool:
        if type(x) in (list, tuple):
            return any(map(self._is_live, x))
        return isinstance(x, torch.Tensor) and (id(x) in self._live or id(x) not in self._made)

    def place(self, x: Any) -> int:
        if type(x) in (list, tuple) and self._is_live(x):
            return self._add(_as_tuple if type(x) is tuple else _as_list, x, {})
        if isinstance(x, torch.Tensor) and id(x) in self._live:
            return self._live[id(x)]
        self.values.append(x)
        return len(self.values) - 1

    def _add(self, function: Callable[..., Any], args: Any, kwargs: Any) -> int:
        places = list(map(self.place, args)), {name: self.place(x) for name, x in kwargs.items()}
        self.values.append(None)
        self.calls.append(_Call(function, *places, len(self.values) - 1, []))
        return len(self.values) - 1

    def __torch_function__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(kind, torch.Tensor) for kind in kinds):
            return NotImplemented  # a Keras variable unwraps itself, and calls again
        kwargs, name = kwargs or {}, getattr(op, "__name__", "")
        result, given = op(*args, **kwargs), [*args, *kwargs.values()]
        target, is_live = _target(name, args, kwargs, result), self._is_live(given)
        writes = target is not None
        if is_live and (_reads_values(name, given) or (writes and not self._is_live(target))):
            self.is_repeatable = False
        self.is_repeatable &= not any(word in name for word in _RANDOM)
        parts = list(result) if isinstance(result, (tuple, list)) else [result]
        tensors = [(i, x) for i, x in enumerate(parts) if isinstance(x, torch.Tensor)]
        if is_live and name == "reshape":  # only the last of several matters
            op = torch.reshape
            args = (self._unshaped.get(id(args[0]), args[0]), result.shape)
            kwargs = {}
            self._unshaped[id(result)] = args[0]
        is_same = not writes and bool(args) and result is args[0] and name != "contiguous"
        if is_live and name in ("reshape", "broadcast_to") and result.shape == args[0].shape:
            self._live[id(result)] = self.place(args[0])
        elif is_live and (tensors or writes) and not is_same:
            place = self._add(op, args, kwargs)
            self.writes.update([place] if writes else [])
            for i, x in tensors:
                self._live[id(x)] = place if x is result else self._part(place, i)
        self._made.update({id(x): x for _, x in tensors if not (is_live and is_same)})
        if writes:  # a reshape may have been a copy
            self.is_repeatable &= id(target) not in self._unshaped
            self._unshaped.clear()
        return result

    def _part(self, place: int, i: int) -> int:
        self.values.append(None)
        self.calls.append(_Call(lambda parts: parts[i], [place], {}, len(self.values) - 1, []))
        return len(self.values) - 1


class _Replay:
    def __init__(self, recording: _Recording, results: Any) -> None:
        self._places = list(map(recording.place, keras.tree.flatten(results)))
        self._values, self._calls = recording.values, list[_Call]()
        self._structure = keras.tree.map_structure(lambda _: 0, results)
        kept = set(self._places)
        for call in reversed(recording.calls):
            if call.result in kept or call.result in recording.writes:
                call.done.extend({*call.args, *call.kwargs.values()} - kept)
                kept.update(call.done)
                self._calls.append(call)
        self._calls.reverse()

    def __call__(self, inputs: list[Tensor]) -> Any:
        values = [*inputs, *self._values[len(inputs) :]]
        for function, args, kwargs, result, done in self._calls:
            named = {name: values[i] for name, i in kwargs.items()} if kwargs else kwargs
            values[result] = function(*[values[i] for i in args], **named)
            for i in done:
                values[i] = None
        return keras.tree.pack_sequence_as(self._structure, [values[i] for i in self._places])


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """It takes and gives structures of tensors. A shape is recorded when it comes again."""
    known: collections.OrderedDict[Any, Any] = collections.OrderedDict()

    @torch.no_grad()
    def call(*arguments: Any) -> Any:
        inputs = keras.tree.flatten(arguments)
        key = tuple((x.shape, x.dtype) for x in inputs)
        found = known.pop(key, None)
        known[key] = found or "seen"
        if len(known) > _SHAPES_KEPT:
            known.popitem(last=False)
        if isinstance(found, _Replay):
            return found(inputs)
        if found != "seen":
            return function(*arguments)
        inputs = [x.view_as(x) for x in inputs]  # one tensor may be given twice
        _thread.is_recording = True
        try:
            with _Recording(inputs) as recording:
                results = function(*keras.tree.pack_sequence_as(arguments, inputs))
        finally:
            _thread.is_recording = False
        known[key] = _Replay(recording, results) if recording.is_repeatable else "eager"
        return results

    return call
