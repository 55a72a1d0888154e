"""How to run a function on JAX, and what a user could write there instead."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.workloads import Indices, Sizes

# Otherwise all but the smallest programs go to another thread, which takes longer than some run.
jax.config.update("jax_cpu_enable_async_dispatch", False)

Tensor = Any
VERSION = f"JAX {jax.__version__}"
PLAIN, COMPILED = None, "XLA"
GPU = "" if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
wait = jax.block_until_ready


def prepare(
    function: Callable[..., Tensor], compiled: bool, x: Tensor, cotangent: Tensor, *others: Any
) -> Callable[[], list[Tensor]]:
    """A call of `function(x, *others)` and, given a cotangent, of its first result's gradient."""

    def step(x: Tensor, cotangent: Tensor, *others: Any) -> list[Tensor]:
        def results(x: Tensor) -> tuple[Tensor, list[Tensor]]:
            y, *rest = jax.tree.leaves(function(x, *others))
            return y, rest

        if cotangent is None:
            return jax.tree.leaves(results(x))
        y, pull_back, rest = jax.vjp(results, x, has_aux=True)
        return [y, *rest, *pull_back(cotangent)]

    program = jax.jit(step).lower(x, cotangent, *others).compile()

    def call() -> list[Tensor]:
        return program(x, cotangent, *others)

    call.program = program  # type: ignore[attr-defined]
    return call


def peak_gpu_bytes(call: Any) -> int:
    """JAX cannot reset its peak, so this is what the compiler plans to use."""
    memory = call.program.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes


def _where(lengths: Tensor, n: Sizes, x: Tensor, other: float = 0) -> Tensor:
    return jnp.where((jnp.arange(n.time) < lengths[:, None])[..., None], x, other)


def _along(x: Tensor, steps: Tensor) -> Tensor:
    return jnp.take_along_axis(x, steps[..., None], 1, mode="promise_in_bounds")


def _mirrored(i: Indices, n: Sizes) -> Tensor:
    step, lengths = jnp.arange(n.time), i.lengths[:, None]
    return jnp.where(step < lengths, lengths - 1 - step, step)


def _shifted(first: Tensor, n: Sizes, end: int) -> Tensor:
    return jnp.minimum(first[:, None] + jnp.arange(n.time), end - 1)


def _ids(i: Indices, n: Sizes) -> Tensor:
    return jnp.zeros(n.rows, "int32").at[i.offsets[1:-1]].add(1).cumsum()


def _pack(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    ids = _ids(i, n)
    return x[ids, jnp.arange(n.rows) - i.offsets[ids]]


def _mean(total: Tensor, i: Indices, like: Tensor) -> Tensor:
    return (total / i.lengths[:, None]).astype(like.dtype)


def _logits(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    return _where(i.lengths, n, x.astype("float32"), -jnp.inf)


def _weighted(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    weights = _where(i.lengths, n, i.weights[..., None])
    return ((_where(i.lengths, n, x) * weights).sum(1) / weights.sum(1)).astype(x.dtype)


def _std(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    wide = x.astype("float32")
    mean = _mean(_where(i.lengths, n, wide).sum(1), i, wide)
    variance = _mean((_where(i.lengths, n, wide - mean[:, None]) ** 2).sum(1), i, wide)
    return jnp.sqrt(variance + 1e-30).astype(x.dtype)


def _truncate(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    n, first = n._replace(time=n.limit), jnp.maximum(i.lengths - n.limit, 0)
    return _where(i.lengths, n, _along(x, _shifted(first, n, x.shape[1])))


def _to_mask(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    rows = i.offsets[:-1, None] + i.left.cumsum(1) - 1
    return jnp.where(i.left[..., None], x[jnp.maximum(rows, 0)], 0)


def _runs(x: Tensor, i: Indices, n: Sizes) -> tuple[Tensor, Tensor]:
    places = jnp.nonzero(i.ids, size=n.rows)
    begins = i.ids != jnp.pad(i.ids[:, :-1], [(0, 0), (1, 0)])
    return x[places], jnp.nonzero(begins[places], size=n.runs + 1, fill_value=n.rows)[0]


STOCK: dict[str, dict[str, Callable[[Tensor, Indices, Sizes], Tensor]]] = {
    "mask": {"where": lambda x, i, n: _where(i.lengths, n, x)},
    "last": {
        "indexing": lambda x, i, n: x[jnp.arange(n.batch), i.lengths - 1],
        "take_along_axis": lambda x, i, n: _along(x, i.lengths[:, None] - 1)[:, 0],
    },
    "reverse": {
        "indexing": lambda x, i, n: x[jnp.arange(n.batch)[:, None], _mirrored(i, n)],
        "take_along_axis": lambda x, i, n: _along(x, _mirrored(i, n)),
    },
    "slice": {
        "take_along_axis": lambda x, i, n: _where(
            i.count, n, _along(x, _shifted(i.start, n, n.time))
        )
    },
    "pack": {"indexing": _pack},
    "unpack": {
        "indexing": lambda x, i, n: _where(i.lengths, n, x[_shifted(i.offsets[:-1], n, n.rows)])
    },
    "pool": {"where": lambda x, i, n: _mean(_where(i.lengths, n, x).sum(1, "float32"), i, x)},
    "packed pool": {
        "segment_sum": lambda x, i, n: _mean(
            jax.ops.segment_sum(x.astype("float32"), _ids(i, n), n.batch, True), i, x
        )
    },
    "softmax": {
        "nn.softmax": lambda x, i, n: jax.nn.softmax(_logits(x, i, n), 1).astype(x.dtype),
        "nn.softmax, time last": lambda x, i, n: jax.nn.softmax(_logits(x, i, n).mT).mT.astype(
            x.dtype
        ),
    },
    "log-softmax": {
        "nn.log_softmax": lambda x, i, n: _where(
            i.lengths, n, jax.nn.log_softmax(_logits(x, i, n), 1)
        ).astype(x.dtype)
    },
    "weighted pool": {"where": _weighted},
    "std pool": {"two passes": _std},
    "logsumexp pool": {
        "nn.logsumexp": lambda x, i, n: jax.nn.logsumexp(_logits(x, i, n), 1).astype(x.dtype)
    },
    "shift": {
        "pad": lambda x, i, n: _where(i.lengths, n, jnp.pad(x[:, :-1], [(0, 0), (1, 0), (0, 0)]))
    },
    "truncate": {"take_along_axis": _truncate},
    "unpack to mask": {"indexing": _to_mask},
    "pack runs": {"nonzero": _runs},
}
NOT_COMPILABLE = ()
OWN = {
    "Diag, building": jax.vmap(jnp.diag),
    "Diag, extracting": lambda x: jnp.diagonal(x, 0, -2, -1),
    "Ravel": lambda x, shape: jnp.ravel_multi_index(tuple(x.T), shape, "clip"),
    "Unravel": lambda x, shape: jnp.stack(jnp.unravel_index(x, shape), -1),
}
