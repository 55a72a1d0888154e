"""All that we use of TensorFlow's and Keras's that is not public. Any of it may go away.

Each answer then errs toward the portable path, in the form that is safe to export.
"""

import re
import sys
from collections.abc import Sequence

import tensorflow as tf

from keras_seqops._layout import Tensor
from keras_seqops._stock import is_called_from

_EXPORTERS = re.compile(
    r"keras\.src\..*export|tf2onnx\.|tensorflow\.lite\.|tensorflow\.python\.saved_model\.save"
)
LITERT = re.compile(r"keras\.src\..*litert|tensorflow\.lite\.")
_KERAS_STEPS = ("one_step_on_data", "multi_step_on_data")
_DATASET_FUNCTIONS = "Dataset_"
_FORWARD_MODE = "tensorflow.python.eager.forwardprop_util"


def under_xla() -> bool | None:
    """None if that is unknown."""
    if tf.executing_eagerly():
        return False
    try:
        return tf.__internal__.get_enclosing_xla_context() is not None
    except AttributeError:
        return None


def exporter_on_stack(modules: re.Pattern[str] = _EXPORTERS) -> bool:
    """Most exporters trace before TensorFlow's own save context opens.

    A trace may be exported later too, so this may leave things out but must never change a result.
    """
    return not tf.executing_eagerly() and is_called_from(modules)


def in_keras_step() -> bool:
    """Whether this is the graph of `fit`, `evaluate` or `predict`, which nobody exports."""
    return _function_name().startswith(_KERAS_STEPS)


def in_dataset() -> bool:
    return _function_name().startswith(_DATASET_FUNCTIONS)


def _function_name() -> str:
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = getattr(graph, "outer_graph", None)
    return getattr(graph, "name", "")


def may_have_tangents(operands: Sequence[Tensor]) -> bool:
    try:
        return bool(sys.modules[_FORWARD_MODE].pack_tangents(list(operands)).tangents)
    except (KeyError, AttributeError):
        return True


def can_forbid_saving() -> bool:
    return hasattr(tf.compat.v1.get_default_graph(), "mark_as_unsaveable")


def forbid_saving(reason: str) -> None:
    tf.compat.v1.get_default_graph().mark_as_unsaveable(reason)


def memory_device(x: Tensor) -> str:
    """A GPU's int32 tensors mostly lie in host memory."""
    return getattr(x, "backing_device", x.device)
