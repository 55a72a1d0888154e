"""Several sequences in one row, told apart by ids."""

from typing import Any

from keras_seqops._backends import arrays, tracing
from keras_seqops._core import arguments, cuts, rules
from keras_seqops._core.arguments import is_symbolic
from keras_seqops._core.pairs import Packed
from keras_seqops._core.results import offsets_spec, packed_spec
from keras_seqops._core.sequences import read_sequences, require_steps
from keras_seqops._core.sizes import cut, exact_size, packed_output
from keras_seqops._core.symbolic import op
from keras_seqops._layout import INT32_MAX, Kind, Size, Tensor
from keras_seqops._overflow import Overflow
from keras_seqops._primitives.dispatch import uses_kernel
from keras_seqops._primitives.move import MOVE, move
from keras_seqops._primitives.rows import clamp, lengths_of
from keras_seqops._primitives.scan import count_reached


@op
def pack_runs(x: Any, ids: Any, *, size: int | None = None, count: int | None = None) -> Packed:
    """Packs each run of one nonzero id within a row as a sequence.

    That reads several documents in a row, or word pieces by their word.

    Args:
        x: (batch, time, ...).
        ids: (batch, time), with 0 in the padding.
        size: The rows of the result; those past the last sequence are zeros. Without it they are
            exact, or batch * time under a compiler that needs static shapes.
        count: The number of sequences; the spare ones are empty. Without it that is exact, which a
            compiler that needs static shapes refuses.

    Returns:
        `Packed(values, offsets)`.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> x, ids = [[5, 6, 7, 9], [8, 9, 9, 9]], [[1, 1, 2, 0], [2, 0, 0, 0]]
    >>> keras.ops.convert_to_numpy(ops.pack_runs(x, ids).offsets).tolist()
    [0, 2, 3, 4]
    """
    size, count = arguments.read_size(size), arguments.read_size(count, "count")
    given = read_sequences(x, None, None, None, 1)
    ids = arguments.as_array("ids", ids)
    if arrays.dtype(ids) != "bool":
        arguments.verify(rules.whole, "ids", arguments.read_integers("ids", ids))
    require_steps("ids", ids, arrays.static_shape(given.x)[:2])
    if is_symbolic(x):
        return Packed(packed_spec(given, size).values, offsets_spec(count))
    valid, begins = _marks(given.for_each_step(arguments.read_data("ids", ids)))
    source = given.layout()._replace(kind=Kind.MASK, tensor=valid)
    found = arrays.reshape(arrays.sum(lengths_of(source._replace(tensor=begins)), 0), (1,))
    fits = count is None or arguments.verify(rules.runs_in_count, "ids", found, count)
    count = exact_size("pack_runs", found[0], "count") if count is None else count
    capacity = source.batch * source.capacity
    lengths = lengths_of(source)
    target = packed_output("lengths", lengths, source.batch, size, capacity)
    offsets = clamp(_true_places(move(begins, source, target), count + 1), target.tensor[-1])
    if not fits:
        end = arrays.take(offsets, cut(found, count, Overflow.COUNT))[0]
        offsets, target = clamp(offsets, end), target._replace(tensor=clamp(target.tensor, end))
    overflows = cuts.either(
        cuts.beyond(arrays.offsets_from(lengths)[-1:], size),
        None if fits else cuts.beyond(found, count),
    )
    if overflows is not None:  # the runs that reach the last row stand for those after it
        overflows = overflows & (offsets[1:] >= offsets[-1]) & (arrays.arange(count) < found)
    return cuts.marked(move(given.x, source, target), offsets, overflows)


def _marks(ids: Tensor) -> tuple[Tensor, Tensor]:
    """For each step: whether it is valid, and whether it begins a run."""
    ids = arrays.as_index(ids) if arrays.dtype(ids) in ("bool", "int32") else ids
    zero = arrays.full((arrays.shape(ids)[0], 1), 0, arrays.dtype(ids))
    valid = ~arrays.equal(ids, zero)
    return valid, valid & ~arrays.equal(ids, arrays.concatenate([zero, ids], 1)[:, :-1])


def _true_places(flags: Tensor, count: Size) -> Tensor:
    """Where the first `count` true flags stand. A missing one stands past the end."""
    # A search is several times as fast, but its shape stalls a GPU and suits no compiler.
    if uses_kernel(MOVE, flags) and tracing.runs_on_cpu(flags):
        missing = arrays.indices((count,), INT32_MAX)
        places = arrays.concatenate([arrays.as_index(arrays.nonzero(flags)[0]), missing], 0)
        return arrays.reshape(places[:count], (count,))
    return count_reached(clamp(arrays.cumsum(arrays.as_index(flags)), count), count)
