"""Tells a tensor that stays as it is, such as a mask, from a buffer that is written to.

Code is read with the values of the first, and for any values of the second.
"""

import weakref
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from keras_seqops._backends.torch import private
from keras_seqops._layout import Tensor

_MOST_COMPARED = 2**14  # values, for the writes that torch does not count

_at_first = WeakTensorKeyDictionary()
_changed: Any = weakref.WeakSet()  # the memory, which views share


def is_constant(x: Tensor) -> bool:
    """False for good once it has been written to since this was first asked."""
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout is not torch.strided:
        return True
    with private.unintercepted():
        version, values = _at_first.get(x) or _at_first.setdefault(x, _state(x))
        is_same = version == private.version_of(x) and (
            values is None or torch.equal(values, _bytes(x))
        )
        if not is_same:
            _changed.add(x.untyped_storage())
        return not has_changed(x)


def has_changed(x: Tensor) -> bool:
    return x.untyped_storage() in _changed


def _state(x: Tensor) -> tuple[int, Tensor]:
    is_small = x.is_cpu and x.numel() <= _MOST_COMPARED
    return private.version_of(x), _bytes(x).clone() if is_small else None


def _bytes(x: Tensor) -> Tensor:
    """In which NaN equals itself."""
    return x.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
