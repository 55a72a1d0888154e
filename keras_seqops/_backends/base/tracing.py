"""What is known of a tensor that may be traced, and of who traces it."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from keras import ops

from keras_seqops._layout import Size, Tensor
from keras_seqops._overflow import Overflow
from keras_seqops._stock import is_called_from

_CHECKPOINTS = re.compile(r"torch\.utils\.checkpoint$|.*\.ops\.custom_gradient$")

Function = TypeVar("Function", bound=Callable[..., Any])


class Tracing:
    def host_values(self, x: Tensor, wait: bool) -> np.ndarray | None:
        """The values of `x`, or None if it is traced, or on a device and we may not `wait`."""
        return ops.convert_to_numpy(x)

    def is_constant(self, x: Tensor) -> bool:
        """False for good once it has been written to since this was first asked."""
        return True

    def check_when_run(self, rule: Callable[..., None], name: str, values: Sequence[Any]) -> None:
        """Has a traced program call `rule(name, *arrays)` each time it runs, if it can."""

    def watch(self, counts: Tensor, limit: int, kind: Overflow) -> Tensor:
        """`counts`. A program that uses them reports one above `limit`, if no device must wait."""
        return counts

    def exact_size(self, size: Tensor) -> Size | None:
        """A computed size as a dimension, or None under a compiler that needs static shapes."""
        return int(size)

    def under_xla(self) -> bool:
        return False

    def runs_on_cpu(self, x: Tensor) -> bool:
        """Whether ops on `x` are known to."""
        return False

    def exports_to_litert(self) -> bool:
        return False

    def masks_cost_cudnn(self, x: Tensor, dtype: str) -> bool:
        """Whether a recurrent layer of `dtype` could use cuDNN for `x`, but only without a mask."""
        return False

    def packs_for_cudnn(self, x: Tensor) -> bool:
        """Whether the framework can then hand cuDNN packed sequences."""
        return False

    def checked_lookups(self) -> contextlib.AbstractContextManager[Any]:
        """A block in which an index out of range does no harm, on any device."""
        return contextlib.nullcontext()

    def hides_bad_lookups(self) -> bool:
        """Whether an index out of range gives neither an error nor NaN."""
        return False

    def fuses_attention(self, x: Tensor) -> bool:
        """Whether `keras.ops.dot_product_attention` may have a kernel of its own for `x`."""
        return False

    def convolves_rows(self, x: Tensor) -> bool:
        """Whether our convolution of one long row beats the framework's here."""
        return False

    def lies_by_column(self, x: Tensor) -> bool:
        """Whether `x` is a transposed view of a matrix in host memory."""
        return False

    def outside_traces(self) -> contextlib.AbstractContextManager[Any]:
        """A block whose constants have values, even while a program is being traced."""
        return contextlib.nullcontext()

    def infers_shapes_only(self, x: Tensor) -> bool:
        """Whether `x` is a stand-in that Keras passes through a model to build it."""
        return False

    def as_written(self, function: Function) -> Function:
        """Keeps a tracer from rewriting the Python of `function` and of all that it calls."""
        return function

    def if_run_here(
        self, native: Callable[..., Any], portable: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Calls `native`, or `portable` if it turns out after tracing that a kernel will not do."""
        return native(*arguments)

    def fused(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function`, as one program where that beats running it op by op."""
        return function(*arguments)

    def can_run_eagerly(self) -> bool:
        """Whether a block `outside_traces` could run eagerly here."""
        return True

    def uncompiled(self, function: Function) -> Function:
        """Where a compiler can leave a function to Python, it does so with this one."""
        return function

    def plans_ahead(self, step: Any) -> bool:
        """Where a compiler must trace all Python, this runs `step.plan_ahead()` for it."""
        return False

    def can_call_eagerly(self) -> bool:
        """Whether the program being traced may hold `call_eagerly`."""
        return False

    def call_eagerly(
        self, function: Callable[..., list[Tensor]], tensors: Sequence[Tensor], specs: Sequence[Any]
    ) -> list[Tensor]:
        """Has the program call `function` when it runs. `specs` are (dtype, shape) pairs."""
        raise NotImplementedError

    def compiles_with_xla(self) -> bool:
        """Whether `fit` and `predict` do so unless they are told otherwise."""
        return False

    def compiled(
        self, function: Callable[..., Any], variables: Sequence[Any], is_frequent: bool = False
    ) -> Callable[..., Any]:
        """For inference on tensors. It reads `variables` live, and may use up its first argument.

        One that `is_frequent` is worth more work at first.
        """
        return function

    def compiles_each_shape(self) -> bool:
        """Of the arguments of a function that is `compiled`."""
        return False

    def run_once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function` in the way that costs least for shapes that will not come again."""
        return function(*arguments)

    def shapes_only(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The same, if only the shapes of the results are needed."""
        return function(*arguments)

    def may_run_again(self) -> bool:
        """Whether the caller is within a checkpoint, whose backward pass calls it once more."""
        return is_called_from(_CHECKPOINTS)

    def compiles_each_op(self) -> bool:
        """Then `run_once` traces its function."""
        return False

    def eager_counts(self, counts: Tensor) -> np.ndarray | None:
        """Their values wherever `exact_size` would give an int, or else None."""
        return self.host_values(counts, wait=True)

    def has_other_processes(self) -> bool:
        """Whether this is one of several processes that train together."""
        return int(os.environ.get("WORLD_SIZE", "1")) > 1

    def local_batches(self, model: Any, x: Any) -> list[Any] | None:
        """What each replica of a step gets of `x`. None if this process cannot read it all."""
        return [x]

    def on_copies(self, function: Callable[..., Any], state: Any, *arguments: Any) -> Any:
        """Calls a step that would use up `state`, and waits for any error that it raises."""
        return function(state, *arguments)
