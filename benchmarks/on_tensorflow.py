"""How to run a function on TensorFlow, and what a user could write there instead."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from benchmarks.workloads import Indices, Sizes

Tensor = Any
VERSION = f"TensorFlow {tf.__version__}"
PLAIN, COMPILED = "graph", "XLA"
GPU = "".join(
    tf.config.experimental.get_device_details(gpu).get("device_name", "GPU")
    for gpu in tf.config.get_visible_devices("GPU")[:1]
)


def prepare(
    function: Callable[..., Tensor], compiled: bool, x: Tensor, cotangent: Tensor, *others: Any
) -> Callable[[], list[Tensor]]:
    """A call of `function(x, *others)` and, given a cotangent, of its first result's gradient."""

    structure = (x, cotangent, others)
    arguments = [tensor for tensor in tf.nest.flatten(structure) if tensor is not None]

    def step(x: Tensor, *flat: Tensor) -> list[Tensor]:
        given = tf.nest.pack_sequence_as(others, flat[cotangent is not None :])
        if cotangent is None:
            return tf.nest.flatten(function(x, *given))
        with tf.GradientTape() as tape:
            tape.watch(x)
            y, *rest = tf.nest.flatten(function(x, *given))
        return [y, *rest, tf.convert_to_tensor(tape.gradient(y, x, flat[0]))]

    # The traced function is called directly: tf.function's own Python would outweigh small ops.
    traced = tf.function(step, jit_compile=compiled, autograph=False)
    concrete = functools.cache(lambda: traced.get_concrete_function(*arguments))
    return lambda: concrete()._call_flat(arguments, concrete().captured_inputs)


def wait(_: Any) -> None:
    if GPU:
        tf.test.experimental.sync_devices()


def peak_gpu_bytes(call: Callable[[], Any]) -> int:
    tf.config.experimental.reset_memory_stats("GPU:0")
    before = tf.config.experimental.get_memory_info("GPU:0")["current"]
    wait(call())
    return tf.config.experimental.get_memory_info("GPU:0")["peak"] - before


def _where(lengths: Tensor, n: Sizes, x: Tensor, other: float = 0) -> Tensor:
    return tf.where(tf.sequence_mask(lengths, n.time)[..., None], x, tf.cast(other, x.dtype))


def _take(x: Tensor, steps: Tensor, n: Sizes) -> Tensor:
    rows = tf.reshape(x, (n.batch * n.time, -1))
    return tf.gather(rows, steps + tf.range(n.batch)[:, None] * n.time)


def _mirrored(i: Indices, n: Sizes) -> Tensor:
    step, lengths = tf.range(n.time), i.lengths[:, None]
    return tf.where(step < lengths, lengths - 1 - step, step)


def _shifted(first: Tensor, n: Sizes, end: int) -> Tensor:
    return tf.minimum(first[:, None] + tf.range(n.time), end - 1)


def _ids(i: Indices, n: Sizes) -> Tensor:
    return tf.cumsum(tf.scatter_nd(i.offsets[1:-1, None], tf.ones(n.batch - 1, "int32"), [n.rows]))


def _pack(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    ids = _ids(i, n)
    rows = ids * n.time + tf.range(n.rows) - tf.gather(i.offsets, ids)
    return tf.gather(tf.reshape(x, (n.batch * n.time, -1)), rows)


def _mean(total: Tensor, i: Indices, like: Tensor) -> Tensor:
    return tf.cast(total / tf.cast(i.lengths, total.dtype)[:, None], like.dtype)


def _softmax(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    logits = _logits(x, i, n)
    weights = tf.exp(logits - tf.stop_gradient(tf.reduce_max(logits, 1, keepdims=True)))
    return tf.cast(weights / tf.reduce_sum(weights, 1, keepdims=True), x.dtype)


def _ragged(x: Tensor, i: Indices) -> Tensor:
    return tf.RaggedTensor.from_row_splits(x, i.offsets, validate=False)


def _logits(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    return _where(i.lengths, n, tf.cast(x, "float32"), -float("inf"))


def _log_softmax(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    logits = _logits(x, i, n)
    return tf.cast(_where(i.lengths, n, logits - tf.reduce_logsumexp(logits, 1, True)), x.dtype)


def _weighted(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    weights = _where(i.lengths, n, i.weights[..., None])
    total = tf.reduce_sum(tf.cast(_where(i.lengths, n, x), "float32") * weights, 1)
    return tf.cast(total / tf.reduce_sum(weights, 1), x.dtype)


def _std(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    wide = tf.cast(x, "float32")
    mean = _mean(tf.reduce_sum(_where(i.lengths, n, wide), 1), i, wide)
    squares = tf.square(_where(i.lengths, n, wide - mean[:, None]))
    return tf.cast(tf.sqrt(_mean(tf.reduce_sum(squares, 1), i, wide) + 1e-30), x.dtype)


def _truncate(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    narrow = n._replace(time=n.limit)
    steps = _shifted(tf.maximum(i.lengths - n.limit, 0), narrow, n.time)
    return _where(i.lengths, narrow, _take(x, steps, n))


def _to_mask(x: Tensor, i: Indices, n: Sizes) -> Tensor:
    rows = i.offsets[:-1, None] + tf.cumsum(tf.cast(i.left, "int32"), 1) - 1
    return tf.where(i.left[..., None], tf.gather(x, tf.maximum(rows, 0)), tf.zeros((), x.dtype))


def _begins(i: Indices) -> Tensor:
    return (i.ids != tf.pad(i.ids[:, :-1], [[0, 0], [1, 0]])) & (i.ids > 0)


def _masked_runs(x: Tensor, i: Indices, n: Sizes) -> tuple[Tensor, Tensor]:
    starts = tf.where(tf.boolean_mask(_begins(i), i.ids > 0))[:, 0]
    return tf.boolean_mask(x, i.ids > 0), tf.pad(starts, [[0, 1]], constant_values=n.rows)


def _gathered_runs(x: Tensor, i: Indices, n: Sizes) -> tuple[Tensor, Tensor]:
    valid = tf.cast(i.ids > 0, "int32")
    run = tf.cumsum(tf.cast(tf.reshape(_begins(i), [-1]), "int32"))
    lengths = tf.math.unsorted_segment_sum(tf.reshape(valid, [-1]), run, n.runs + 1)
    offsets = tf.pad(tf.cumsum(tf.reduce_sum(valid, 1)), [[1, 0]])
    return _pack(x, i._replace(offsets=offsets), n), tf.cumsum(lengths)


STOCK: dict[str, dict[str, Callable[[Tensor, Indices, Sizes], Tensor]]] = {
    "mask": {"where": lambda x, i, n: _where(i.lengths, n, x)},
    "last": {
        "gather": lambda x, i, n: tf.gather(x, i.lengths - 1, batch_dims=1),
        "gather_nd": lambda x, i, n: tf.gather_nd(
            x, tf.stack([tf.range(n.batch), i.lengths - 1], 1)
        ),
    },
    "reverse": {
        "reverse_sequence": lambda x, i, n: tf.reverse_sequence(x, i.lengths, 1, 0),
        "flat gather": lambda x, i, n: _take(x, _mirrored(i, n), n),
    },
    "slice": {
        "flat gather": lambda x, i, n: _where(i.count, n, _take(x, _shifted(i.start, n, n.time), n))
    },
    "pack": {
        "RaggedTensor": lambda x, i, n: tf.RaggedTensor.from_tensor(x, i.lengths).values,
        "flat gather": _pack,
    },
    "unpack": {
        "RaggedTensor": lambda x, i, n: _ragged(x, i).to_tensor(
            shape=(n.batch, n.time, x.shape[1])
        ),
        "flat gather": lambda x, i, n: _where(
            i.lengths, n, tf.gather(x, _shifted(i.offsets[:-1], n, n.rows))
        ),
    },
    "pool": {
        "where": lambda x, i, n: _mean(
            tf.reduce_sum(tf.cast(_where(i.lengths, n, x), "float32"), 1), i, x
        )
    },
    "packed pool": {
        "RaggedTensor": lambda x, i, n: tf.cast(
            tf.reduce_mean(_ragged(tf.cast(x, "float32"), i), 1), x.dtype
        ),
        "segment_sum": lambda x, i, n: _mean(
            tf.math.unsorted_segment_sum(tf.cast(x, "float32"), _ids(i, n), n.batch), i, x
        ),
    },
    "softmax": {
        "nn.softmax": lambda x, i, n: tf.nn.softmax(_where(i.lengths, n, x, -float("inf")), 1),
        "exp and sum": _softmax,
    },
    "log-softmax": {"reduce_logsumexp": _log_softmax},
    "weighted pool": {"where": _weighted},
    "std pool": {"two passes": _std},
    "logsumexp pool": {
        "reduce_logsumexp": lambda x, i, n: tf.cast(
            tf.reduce_logsumexp(_logits(x, i, n), 1), x.dtype
        )
    },
    "shift": {
        "pad": lambda x, i, n: _where(i.lengths, n, tf.pad(x[:, :-1], [[0, 0], [1, 0], [0, 0]]))
    },
    "truncate": {"flat gather": _truncate},
    "unpack to mask": {
        "scatter_nd": lambda x, i, n: tf.scatter_nd(
            tf.where(i.left), x, (n.batch, n.time, x.shape[1])
        ),
        "flat gather": _to_mask,
    },
    "pack runs": {"boolean_mask": _masked_runs, "flat gather": _gathered_runs},
}
NOT_COMPILABLE = ("RaggedTensor", "scatter_nd", "boolean_mask")
OWN = {
    "Diag, building": tf.linalg.diag,
    "Diag, extracting": tf.linalg.diag_part,
    # TensorFlow has no ravel, and its unravel does not compile.
    "Ravel": lambda x, shape: (x[..., 0] * shape[1] + x[..., 1]) * shape[2] + x[..., 2],
    "Unravel": lambda x, shape: tf.transpose(tf.unravel_index(x, shape)),
}
