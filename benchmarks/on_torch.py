"""How to run a function on torch, and what a user could write there instead."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.workloads import Indices, Sizes

Tensor = Any
VERSION = f"torch {torch.__version__}"
PLAIN, COMPILED = "eager", "torch.compile"
GPU = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
torch._functorch.config.donated_buffer = False


def prepare(
    function: Callable[..., Tensor], compiled: bool, x: Tensor, cotangent: Tensor, *others: Any
) -> Callable[[], list[Tensor]]:
    """A call of `function(x, *others)` and, given a cotangent, of its first result's gradient."""
    function = torch.compile(function, fullgraph=True, dynamic=False) if compiled else function
    x = x if cotangent is None else x.detach().requires_grad_()

    def call() -> list[Tensor]:
        result = function(x, *others)
        y, *rest = result if isinstance(result, tuple) else [result]
        return [y, *rest, *(() if cotangent is None else torch.autograd.grad(y, x, cotangent))]

    return call


def wait(_: Any) -> None:
    if GPU:
        torch.cuda.synchronize()


def peak_gpu_bytes(call: Callable[[], Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    wait(call())
    return torch.cuda.max_memory_allocated() - before


def _range(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def _valid(lengths: Tensor, n: Sizes) -> Tensor:
    return _range(n.time, lengths) < lengths[:, None]


def _where(lengths: Tensor, n: Sizes, x: Tensor, other: float = 0) -> Tensor:
    return torch.where(_valid(lengths, n)[..., None], x, other)


def _gather(x: Tensor, steps: Tensor) -> Tensor:
    return x.gather(1, steps.long()[..., None].expand(-1, -1, x.shape[2]))


def _select(x: Tensor, steps: Tensor, n: Sizes) -> Tensor:
    rows = (steps + _range(n.batch, x)[:, None] * n.time).flatten()
    return x.flatten(0, 1).index_select(0, rows).view(*steps.shape, -1)


def _mirrored(i: Indices, n: Sizes) -> Tensor:
    step, lengths = _range(n.time, i.lengths), i.lengths[:, None]
    return torch.where(step < lengths, lengths - 1 - step, step)


def _shifted(first: Tensor, n: Sizes, end: int) -> Tensor:
    return (first[:, None] + _range(n.time, first)).clamp(max=end - 1)


def _ids(i: Indices, n: Sizes) -> Tensor:
    return torch.repeat_interleave(i.lengths.long(), output_size=n.rows)


def _rows(i: Indices, n: Sizes) -> Tensor:
    ids = _ids(i, n)
    return ids * n.time + _range(n.rows, ids) - i.offsets[ids]


def _index_copy(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    padded = x.new_zeros(n.batch * n.time, x.shape[1]).index_copy_(0, _rows(i, n), x)
    return padded.view(n.batch, n.time, -1)


def _nested(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    nested = torch.nested.nested_tensor_from_jagged(x, i.offsets.long(), max_seqlen=n.time)
    return nested.to_padded_tensor(0, (n.batch, n.time, x.shape[1]))


def _index_add(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    total = x.new_zeros(n.batch, x.shape[1], dtype=torch.float32).index_add_(
        0, _ids(i, n), x.float()
    )
    return (total / i.lengths[:, None]).to(x.dtype)


def _weighted(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    weights = (i.weights * _valid(i.lengths, n))[:, None]
    return ((weights @ _where(i.lengths, n, x).float())[:, 0] / weights.sum(2)).to(x.dtype)


def _std(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    wide, count = x.float(), i.lengths[:, None]
    mean = _where(i.lengths, n, wide).sum(1) / count
    variance = _where(i.lengths, n, wide - mean[:, None]).square().sum(1) / count
    return (variance + 1e-30).sqrt().to(x.dtype)


def _truncate(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    narrow = n._replace(time=n.limit)
    steps = _shifted((i.lengths - n.limit).clamp(min=0), narrow, n.time)
    return _where(i.lengths, narrow, _select(x, steps, n))


def _to_mask(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    rows = i.left.flatten().nonzero()[:, 0]
    padded = x.new_zeros(n.batch * n.time, x.shape[1]).index_copy_(0, rows, x)
    return padded.view(n.batch, n.time, -1)


def _runs(x: Tensor, i: Indices, n: Sizes) -> tuple[Tensor, Tensor]:
    rows = i.ids.flatten().nonzero()[:, 0]
    begins = (i.ids != torch.constant_pad_nd(i.ids, (1, -1))).flatten().index_select(0, rows)
    offsets = torch.constant_pad_nd(begins.nonzero()[:, 0], (0, 1), n.rows)
    return x.flatten(0, 1).index_select(0, rows), offsets


def _logits(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    return _where(i.lengths, n, x, -torch.inf)


STOCK: dict[str, dict[str, Callable[[Tensor, Indices, Sizes], Tensor]]] = {
    "mask": {"where": lambda x, i, n: _where(i.lengths, n, x)},
    "last": {
        "indexing": lambda x, i, n: x[_range(n.batch, x), i.lengths - 1],
        "gather": lambda x, i, n: _gather(x, i.lengths[:, None] - 1).squeeze(1),
    },
    "reverse": {
        "gather": lambda x, i, n: _gather(x, _mirrored(i, n)),
        "index_select": lambda x, i, n: _select(x, _mirrored(i, n), n),
    },
    "slice": {
        "gather": lambda x, i, n: _where(i.count, n, _gather(x, _shifted(i.start, n, n.time))),
        "index_select": lambda x, i, n: _where(
            i.count, n, _select(x, _shifted(i.start, n, n.time), n)
        ),
    },
    "pack": {
        "boolean indexing": lambda x, i, n: x[_valid(i.lengths, n)],
        "index_select": lambda x, i, n: x.flatten(0, 1).index_select(0, _rows(i, n)),
    },
    "unpack": {"nested": _nested, "index_copy": _index_copy},
    "pool": {
        "where": lambda x, i, n: (_where(i.lengths, n, x).sum(1) / i.lengths[:, None]).to(x.dtype)
    },
    "packed pool": {
        "segment_reduce": lambda x, i, n: torch.segment_reduce(
            x.float(), "mean", offsets=i.offsets, unsafe=True
        ).to(x.dtype),
        "index_add": _index_add,
    },
    "softmax": {"softmax": lambda x, i, n: _logits(x, i, n).softmax(1)},
    "log-softmax": {
        "log_softmax": lambda x, i, n: _where(i.lengths, n, _logits(x, i, n).log_softmax(1))
    },
    "weighted pool": {"matmul": _weighted},
    "std pool": {"two passes": _std},
    "logsumexp pool": {
        "logsumexp": lambda x, i, n: _logits(x, i, n).float().logsumexp(1).to(x.dtype)
    },
    "shift": {"pad": lambda x, i, n: _where(i.lengths, n, torch.constant_pad_nd(x, (0, 0, 1, -1)))},
    "truncate": {"index_select": _truncate},
    "unpack to mask": {"nonzero": _to_mask},
    "pack runs": {"nonzero": _runs},
}
NOT_COMPILABLE = ("boolean indexing", "nested", "segment_reduce", "nonzero")
OWN = {
    "Diag, building": torch.diag_embed,
    "Diag, extracting": lambda x: x.diagonal(0, -2, -1),
    # torch has no ravel.
    "Ravel": lambda x, shape: (x[..., 0] * shape[1] + x[..., 1]) * shape[2] + x[..., 2],
    "Unravel": lambda x, shape: torch.stack(torch.unravel_index(x, shape), -1),
}
