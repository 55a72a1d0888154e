"""All that we use of JAX's that is not public. Any of it may go away."""

import inspect
import re
import traceback
from typing import Any

_EXPORTERS = re.compile(r"keras\.src\..*export|jax\.experimental\.jax2tf|jax\._src\.export")


def exporter_on_stack() -> bool:
    frames = traceback.walk_stack(inspect.currentframe())
    return any(_EXPORTERS.match(frame.f_globals.get("__name__", "")) for frame, _ in frames)


def runs_here_on_one_cpu(context: Any) -> bool:
    """Whether the program being lowered is for this process, and not for an export."""
    try:
        module = context.module_context
        return (
            tuple(module.platforms) == ("cpu",)
            and not module.lowering_parameters.for_export
            and module.axis_context.num_devices == 1
        )
    except AttributeError:
        return False
