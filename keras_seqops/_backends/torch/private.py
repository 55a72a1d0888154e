"""All that we use of torch's that is not public. Any of it may go away."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from keras_seqops._layout import Tensor


def is_intercepted() -> bool | None:
    """Whether `torch.func`, `make_fx` or a dispatch mode is at work. None if that is unknown."""
    try:
        return bool(
            torch._C._are_functorch_transforms_active()
            or torch._C._len_torch_dispatch_stack()
            or torch.utils._python_dispatch.is_in_torch_dispatch_mode()  # sees `pre_dispatch`
        )
    except AttributeError:
        return None


def lazy_copy(x: Tensor) -> Tensor:
    """A copy that costs nothing until one of the two is written to."""
    try:
        return torch._lazy_clone(x)
    except (AttributeError, RuntimeError):  # not every allocator's memory can be shared
        return x.clone()


def needs_one_graph() -> bool:
    """Whether the `torch.compile` at work has `fullgraph=True`."""
    try:
        return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().one_graph)
    except AttributeError:
        return False


def dispatch_mode(handle: Callable[[Any, Any, Any], Any]) -> Any:
    """Within it, each op of this thread goes to `handle(op, args, kwargs)`."""

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handle(op, args, kwargs or {})

        # torch's own would also set flags that all threads share.
        def __enter__(self) -> None:
            torch.utils._python_dispatch._push_mode(self)

        def __exit__(self, *_: Any) -> None:
            torch.utils._python_dispatch._pop_mode()

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or the first op would import it, which takes seconds

    return Mode()


@contextlib.contextmanager
def unintercepted() -> Iterator[None]:
    """No mode of torch's sees the ops meanwhile."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def described(op: Any, args: Any, kwargs: Any) -> tuple[str, dict[str, Any], list[Any]]:
    """Its name, all its arguments by theirs, and those that it writes to."""
    own = op._schema.arguments
    given = dict(zip((x.name for x in own), args, strict=False)) | kwargs
    named = {x.name: given.get(x.name, x.default_value) for x in own}
    written = [named[x.name] for x in own if x.alias_info and x.alias_info.is_write]
    return op._schema.name.partition("::")[2], named, written


def version_of(x: Tensor) -> int:
    """It counts the writes to a tensor, except through `data` and in inference mode."""
    return 0 if x.is_inference() else x._version


def value_of(variable: Any) -> Tensor:
    """Of a Keras variable, whatever scope is open."""
    return variable._value
