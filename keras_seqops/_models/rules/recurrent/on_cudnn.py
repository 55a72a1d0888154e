"""torch's own recurrent ops on packed sequences, with which cuDNN skips the padding.

They have not run on every device, so each must first agree there with its result on the CPU.
"""

import functools
import logging
from typing import Any

import numpy as np

from keras_seqops._backends import arrays, autodiff, tracing
from keras_seqops._backends.base.loops import Tensors
from keras_seqops._layout import Tensor

_logger = logging.getLogger("keras_seqops")
# By the number of gates: the op, and torch's order of Keras's gates.
_OPS = {1: ("rnn_tanh", [0]), 3: ("gru", [1, 0, 2]), 4: ("lstm", [0, 1, 2, 3])}
_LENGTHS = np.array([5, 0, 37, 1, 5], "int32")  # of the check


def may_run(cell: Any, rows: Tensor) -> bool:
    gates = cell.kernel.shape[1] // cell.units
    return tracing.packs_for_cudnn(rows) and has_passed(str(rows.device), cell.compute_dtype, gates)


def run(
    rows: Tensor, lengths: Tensor, known: np.ndarray, start: Tensors, weights: Tensors
) -> tuple[Tensor, Tensors]:
    """The outputs and the last states. `weights` are the two kernels and a bias for each.

    The host knows the lengths already, and the device works out the order of the rows itself.
    """
    import torch

    count, sizes = np.count_nonzero(known), (known > np.arange(known.max())[:, None]).sum(1)
    lengths = lengths.long()
    order = lengths.argsort(descending=True, stable=True)
    ranks, places = order.argsort(), torch.arange(len(rows), device=rows.device)
    active = (lengths > places[: len(sizes), None]).sum(1)
    sequence = torch.searchsorted(lengths.cumsum(0), places, right=True)
    step = places - (lengths.cumsum(0) - lengths)[sequence]
    by_time = (active.cumsum(0) - active)[step] + ranks[sequence]

    first = [x[order] for x in start]
    given = [x[None, :count] for x in first]
    name, gates = _OPS[weights[0].shape[1] // weights[1].shape[0]]
    outputs, *last = getattr(torch, name)(
        rows.index_select(0, torch.empty_like(places).scatter(0, by_time, places)),
        torch.from_numpy(sizes.astype("int64")),
        given if name == "lstm" else given[0],
        _in_one_buffer(weights, gates),
        True,  # it has biases
        1,  # layer
        0.0,  # dropout
        torch.is_grad_enabled(),
        False,  # one direction
    )
    states = [torch.cat([x[0], own[count:]])[ranks] for x, own in zip(last, first, strict=True)]
    return outputs.index_select(0, by_time), states


def _in_one_buffer(weights: Tensors, gates: list[int]) -> list[Tensor]:
    """Otherwise torch copies them into one, and warns."""
    import torch

    turned = [x.movedim(-1, 0) for x in weights]
    buffer = torch.cat([x.chunk(len(gates))[i].reshape(-1) for x in turned for i in gates])
    parts = buffer.split([x.numel() for x in turned])
    return [part.view(x.shape) for part, x in zip(parts, turned, strict=True)]


@functools.cache
def has_passed(device: str, dtype: str, gates: int) -> bool:
    """Whether it gives the outputs, states and gradients that the CPU does in float32."""
    rng, units, count = np.random.default_rng(0), 8, 1 + (gates == 4)
    shapes: list[Any] = [(_LENGTHS.sum(), 6), *[(len(_LENGTHS), units)] * count]
    shapes += [(6, gates * units), (units, gates * units), *[(gates * units,)] * 2]
    noise = [rng.normal(0, 0.3, shape).astype("float32") for shape in shapes]

    def outcome(device: str, dtype: str) -> np.ndarray:
        import torch

        def total(rows: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
            lengths = torch.from_numpy(_LENGTHS).to(device)
            outputs, states = run(rows, lengths, _LENGTHS, rest[:count], rest[count:])
            y = torch.cat([outputs, *states]).float()
            return y.sin().sum(), y

        given = [arrays.cast(torch.from_numpy(x).to(device), dtype) for x in noise]
        y, gradients = autodiff.gradients(total, given)
        parts = [x.detach().float().cpu().numpy().ravel() for x in (y, *gradients)]
        return np.concatenate([x / np.abs(x).max() for x in parts])

    try:
        with tracing.outside_traces():
            agrees = np.allclose(outcome(device, dtype), outcome("cpu", "float32"), atol=0.05)
    except RuntimeError as error:  # the device or its cuDNN lacks the op for this dtype
        _logger.debug("Recurrent layers run padded: %r", error)
        return False
    if not agrees:
        _logger.warning("keras_seqops runs recurrent layers padded: cuDNN failed a check.")
    return agrees
