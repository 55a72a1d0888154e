"""On CUDA an index out of range ends the process, so example data must never send one there."""

from typing import Any

import torch

from keras_seqops._layout import Tensor

_LARGEST_COPY = 2**16


def check(function: Any, args: Any, kwargs: Any) -> None:
    """Tries a call that takes whole numbers on the host first, where such an index raises."""
    given = [x for part in (*args, *kwargs.values()) for x in _parts(part)]
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    if len(given) < 2 or not any(map(_may_index, tensors)):
        return
    try:
        with torch.no_grad():
            function(*_on_host(args), **{name: _on_host(x) for name, x in kwargs.items()})
    except (IndexError, RuntimeError) as error:
        # Any other error is the stand-ins', or comes again from the call itself.
        if any(text in str(error) for text in ("out of range", "out of bounds", "Class values")):
            raise


def _parts(x: Any) -> Any:
    return x if type(x) in (list, tuple) else [x]


def _may_index(x: Tensor) -> bool:
    return x.dtype in (torch.int32, torch.int64) and not (x.is_cpu or x.is_meta)


def _on_host(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_on_host, x))
    if not isinstance(x, torch.Tensor) or x.is_meta:
        return x
    if x.numel() <= _LARGEST_COPY or _may_index(x):
        return x.detach().cpu().clone()
    return torch.zeros((), dtype=x.dtype, device="cpu").expand(x.shape)  # a table needs no values


class Checked(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(kind, torch.Tensor) for kind in kinds):
            return NotImplemented  # a Keras variable unwraps itself, and calls again
        check(op, args, kwargs or {})
        return op(*args, **kwargs or {})
