"""A framework's own attention for sequences of any lengths, on a GPU and in half precision.

None of them has run where we test, so each must first agree with the padded form on the device.
"""

import functools
import logging
from typing import Any

import keras
import numpy as np

from keras_seqops import _backends
from keras_seqops._backends import arrays, autodiff, tracing
from keras_seqops._layout import Layout, Size, Tensor, packed, padded
from keras_seqops._primitives.attention import on_padded
from keras_seqops._primitives.attention.plan import Options
from keras_seqops._primitives.move import fill_padding, move
from keras_seqops._primitives.rows import lengths_of, rows_of
from keras_seqops.kernels._mode import current_mode

_logger = logging.getLogger("keras_seqops")
# Of the check, which has two spare rows as well. Beyond 128 steps torch may take another kernel.
_LENGTHS = {False: [5, 0, 70, 1, 128], True: [129, 0, 300, 1, 70]}


def may_attend(
    parts: list[Tensor], queries: Layout, keys: Layout, options: Options, widths: tuple[Size, Size]
) -> bool:
    """The kernels align a causal mask at the ends of the sequences, so those must be the same."""
    query, _, value = parts
    dtype, features = arrays.dtype(query), int(query.shape[-1])
    fits = (
        dtype in ("float16", "bfloat16")
        and features == value.shape[-1] <= 128
        and features % 8 == 0
        and not options.dropout
        and options.window is None
        and (not options.causal or queries.tensor is keys.tensor is not None)
    )
    if not (fits and tracing.fuses_attention(query) and tracing.can_run_eagerly()):
        return False
    device = str(getattr(query, "device", "")) if _backends.NAME == "torch" else ""
    kinds = {not isinstance(width, int) or width > 128 for width in widths}
    return current_mode() != "off" and all(
        has_passed(device, dtype, features, options.causal, is_long) for is_long in kinds
    )


def attend(
    parts: list[Tensor], queries: Layout, keys: Layout, options: Options, widths: tuple[Size, Size]
) -> Tensor:
    """On packed rows. No sequence of queries or keys is longer than its entry of `widths`."""
    sides = queries, keys, keys
    # The kernels leave the results and the gradients of other rows unwritten.
    has_keys = rows_of(queries).spread(lengths_of(keys) > 0) & rows_of(queries).valid
    query, key, value = map(fill_padding, parts, sides)
    kernel = _on_torch if _backends.NAME == "torch" else _on_jax
    result = kernel([arrays.select(has_keys, query), key, value], sides, options, widths)
    return arrays.select(has_keys, result)


def _on_torch(parts: list[Tensor], sides: Any, options: Options, widths: Any) -> Tensor:
    from torch.nn.attention import varlen

    offsets = [arrays.cast(side.tensor, "int32") for side in sides[:2]]
    window = (-1, 0 if options.causal else -1)
    return varlen.varlen_attn(*parts, *offsets, *widths, scale=options.scale, window_size=window)


def _on_jax(parts: list[Tensor], sides: Any, options: Options, widths: Any) -> Tensor:
    """cuDNN takes padded data and skips the padding. It needs even widths, and no empty row."""
    import jax

    ours, theirs = (padded(sides[0].batch, width + width % 2, 1) for width in widths)
    lengths = [
        arrays.clip(arrays.cast(lengths_of(side), "int32"), 1, width)
        for side, width in zip(sides[:2], widths, strict=True)
    ]
    result = jax.nn.dot_product_attention(
        *map(move, parts, sides, (ours, theirs, theirs)),
        scale=options.scale,
        is_causal=options.causal,
        query_seq_lengths=lengths[0],
        key_value_seq_lengths=lengths[1],
        implementation="cudnn",
    )
    return move(result, ours, sides[0])


@functools.cache
def has_passed(device: str, dtype: str, features: int, causal: bool, is_long: bool) -> bool:
    """Whether it gives the results and gradients of the padded form."""
    lengths = _LENGTHS[is_long]
    options, batch, width = Options(features**-0.5, causal), len(lengths), max(lengths)
    noise = np.random.default_rng(0).normal(size=(4, sum(lengths) + 2, 2, features))

    def on_device(x: np.ndarray, dtype: str) -> Tensor:
        tensor = arrays.cast(arrays.convert(x.astype("float32")), dtype)
        return tensor.to(device) if device else tensor

    def outcome(is_fused: bool) -> list[np.ndarray]:
        layout = packed(batch, noise.shape[1], on_device(np.cumsum([0, *lengths]), "int32"))
        wide, (weights, *given) = padded(batch, width, 1), (on_device(x, dtype) for x in noise)

        def total(*parts: Tensor) -> tuple[Tensor, Tensor]:
            if is_fused:
                y = attend(list(parts), layout, layout, options, (width, width))
            else:
                q, k, v = (arrays.cast(move(x, layout, wide), "float32") for x in parts)
                y = move(
                    on_padded.attend(q, k, v, lengths_of(layout), options, None, None), wide, layout
                )
            y = arrays.cast(y, "float32")
            return keras.ops.sum(y * arrays.cast(weights, "float32")), y

        y, gradients = autodiff.gradients(total, given)
        return [keras.ops.convert_to_numpy(arrays.cast(x, "float32")) for x in (y, *gradients)]

    try:
        with tracing.outside_traces():
            agrees = np.allclose(outcome(True), outcome(False), rtol=0.05, atol=0.05)
    except Exception as error:  # an older framework or GPU lacks it, and says so in any way
        _logger.debug("Attention runs padded: %r", error)
        return False
    if not agrees:
        _logger.warning(
            "keras_seqops runs attention padded: the framework's kernel failed a check."
        )
    return agrees
