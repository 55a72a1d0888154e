"""Layers between all the steps of a sequence and one row for it."""

from typing import Any

from keras_seqops import ops
from keras_seqops._backends import arrays
from keras_seqops._core import arguments
from keras_seqops._core.pairs import PAIRS
from keras_seqops._layout import Tensor
from keras_seqops.layers._base import read_inputs, register
from keras_seqops.layers._sequences import (
    RowEachLayer,
    SameStepsLayer,
    SizedLayer,
)
from keras_seqops.ops._lengths import all_steps
from keras_seqops.ops._reductions import PoolMode


@register
class SequencePool(RowEachLayer):
    """Reduces the steps of each sequence to one.

    Args:
        mode: `"sum"`, `"mean"`, `"sqrt"` (the sum over the root of the length), `"max"`, `"min"`,
            `"var"`, `"std"` (both over n) or `"logsumexp"`.
        axis: The time axis of padded data. From 2 on, all axes before it are batch.
        packed: Whether a list of two is `[values, offsets]`. A `Packed` needs no such flag.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]`, or a `Padded` or `Packed`.
        weights: One number for each step, for sum, mean, var and std. The last three divide by the
            total of the weights, and give 0 if that is 0.

    Returns:
        (batch, ...), with 0 for an empty sequence. With `axis` of 2 or more, it has the Keras mask
        of the sequences that are not empty.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers, ops
    >>> y = layers.SequencePool()(ops.Packed(np.array([1.0, 2.0, 5.0]), [0, 2, 2, 3]))
    >>> keras.ops.convert_to_numpy(y).tolist()
    [1.5, 0.0, 5.0]
    """

    _options = ("mode", "axis", "packed")

    def __init__(
        self, mode: PoolMode = "mean", axis: int = 1, packed: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(axis, packed, **kwargs)
        self.mode = arguments.read_choice("mode", mode, PoolMode)

    def _read_call(self, inputs: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        weights = kwargs.pop("weights", None)
        inputs, kwargs = super()._read_call(inputs, kwargs)
        if weights is None:
            return inputs, kwargs
        return self._joined(inputs, weights=arguments.read_data("weights", weights)), kwargs

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        x, where, _ = self._given(inputs, mask)
        weights = inputs.get("weights") if isinstance(inputs, dict) else None
        return ops.sequence_pool(x, mode=self.mode, weights=weights, **where)


@register
class SequenceSoftmax(SameStepsLayer):
    """Softmax over the steps of each sequence, for each feature. Padding gives 0.

    Args:
        axis: The time axis of padded data. From 2 on, all axes before it are batch.
        packed: Whether a list of two is `[values, offsets]`. A `Packed` needs no such flag.
        log: Whether to give the logarithm.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]`, or a `Padded` or `Packed`.

    Returns:
        A tensor like `x`, with the Keras mask of the real steps if it is padded.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> y = layers.SequenceSoftmax()([np.array([[3.0, 3.0, 9.0]]), [2]])
    >>> keras.ops.convert_to_numpy(y).tolist()
    [[0.5, 0.5, 0.0]]
    """

    _options = ("axis", "packed", "log")

    def __init__(
        self, axis: int = 1, packed: bool = False, log: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(axis, packed, **kwargs)
        self.log = arguments.read_flag("log", log)

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        x, where, _ = self._given(inputs, mask)
        return ops.sequence_softmax(x, log=self.log, **where)


@register
class SequenceExpand(SizedLayer):
    """Repeats one row for each sequence at all its steps. Padding holds 0.

    Args:
        size: The width of a padded result, or the rows of a packed one. A compiler that needs
            static shapes needs it, unless the input has a mask or a pair.
        axis: The time axis of a padded result, 1 or 0.
        packed: Whether the input is `[x, offsets]`.

    Call arguments:
        inputs: `x` (batch, ...) in a list with lengths, a mask, offsets, or a `Padded` or `Packed`
            to be like.

    Returns:
        The steps, with the Keras mask of the real steps if it is padded.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> y = layers.SequenceExpand(size=3)([np.array([7, 8]), [1, 2]])
    >>> keras.ops.convert_to_numpy(y).tolist()
    [[7, 0, 0], [8, 8, 0]]
    """

    @property
    def _forms(self) -> tuple[str, ...]:
        return ("[x, offsets]",) if self.packed else ("[x, lengths]", "[x, mask]")

    def _steps_of(self, x: Tensor, given: Tensor) -> tuple[int | None, ...]:
        batch, width = (*arrays.static_shape(x), None)[0], arrays.static_shape(given)[self.axis]
        return (batch, width) if self.axis == 1 else (width, batch)

    def _recorded(self, inputs: Any) -> Any:
        if type(inputs) in (list, tuple) and len(inputs) == 2 and isinstance(inputs[1], PAIRS):
            x, (like, index) = inputs
            return read_inputs({"values": x, inputs[1]._fields[1]: index, "like": like})
        if isinstance(inputs, ops.Packed) and not self.packed:
            raise self._usage_error(None)
        return super()._recorded(inputs)

    def _expand(self, inputs: Any, to_mask: bool) -> Tensor:
        given = self._given(inputs, None)
        if given.is_whole:
            raise self._usage_error(inputs)
        if to_mask and not given.carries_mask:
            return None
        size: Any = self.size
        if size is None and isinstance(inputs, dict) and "like" in inputs:
            size = {"like": inputs["like"]}
        x = all_steps(given.x, 1) if to_mask else given.x
        return ops.sequence_expand(x, size=size, **given.where)

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        return self._expand(inputs, to_mask=False)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return self._expand(inputs, to_mask=True)
