"""All that we use of torch's that is not public. Any of it may go away."""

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
