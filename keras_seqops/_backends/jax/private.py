"""All that we use of JAX's that is not public. Any of it may go away."""

import re
from typing import Any

from keras_seqops._stock import is_called_from

_EXPORTERS = re.compile(r"keras\.src\..*export|jax\.experimental\.jax2tf|jax\._src\.export")


def exporter_on_stack() -> bool:
    return is_called_from(_EXPORTERS)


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
