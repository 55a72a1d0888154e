"""What code does besides giving results: losses, state, and work across the batch."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import tracing
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback import examples, hooks, packed_attention, proofs
from keras_seqops._models.fallback.alone import LossKind, Traits
from keras_seqops._models.fallback.arrangement import Arrangement, RootLengths
from keras_seqops._models.fallback.block import Block
from keras_seqops._models.fallback.proofs import Prover
from keras_seqops._models.fallback.scopes import Isolated
from keras_seqops._models.rules.recurrent import has_batch_statistics
from keras_seqops._symbols import field
from keras_seqops._symbols.elementwise import apply
from keras_seqops._symbols.field import Symbols, Unreadable

_FRAMEWORKS = {"keras", "keras_seqops", "jax", "jaxlib", "numpy", "tensorflow", "torch"}
_SIZE_NAMES = {"shape", "get_shape", "size", "numel", "len"}


def traits_of(block: Block, prover: Prover, lengths: RootLengths) -> Traits:
    subgraph, sample = block.subgraph, block.sample
    assert sample is not None
    operands = proofs.sequence_of(subgraph, sample, lengths, 0)
    names, flags, scopes = set[str](), list[bool | None](), list[Isolated]()

    def note(layer: keras.Layer, method: Any, args: Any, kwargs: Any) -> Any:
        flags.append(kwargs.get("training"))
        return method(*args, **kwargs)

    def watched(function: Callable[..., Any], tensors: list[Tensor]) -> Any:
        with hooks.handled(list(filter(has_batch_statistics, subgraph.layers())), note):
            return tracing.shapes_only(_names_read(names)(function), tensors)

    def keep_scope(results: list[Tensor], scope: Isolated) -> list[Tensor]:
        scopes.append(scope)
        return results

    if examples.run(subgraph, proofs.examples_of(sample, operands), keep_scope, watched) is None:
        return Traits()
    scope, has_state = scopes[-1], bool(scopes[-1].kept())
    has_softmax = any(isinstance(x, keras.layers.Softmax) for x in subgraph.layers())
    attends = has_softmax or not names.isdisjoint(packed_attention.OPS)
    return Traits(
        losses=_loss_kinds(block, prover, lengths, operands) if scope.losses else (),
        has_statistics=any(flags) or (has_state and _keeps_data(block, prover, lengths)),
        has_state=has_state,
        reads_width=not _SIZE_NAMES.isdisjoint(names),
        variables=[*scope.read.values()],
        attention=packed_attention.guesses(subgraph) if attends else (),
    )


@contextlib.contextmanager
def _names_read(names: set[str]) -> Iterator[None]:
    """Collects the names in all of the user's functions that run."""

    def note(frame: Any, event: str, _: Any) -> None:
        if event == "call":
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _FRAMEWORKS and package not in sys.stdlib_module_names:
                is_ours = package == "optree" or frame.f_code.co_filename.startswith("<")
                names.update(() if is_ours and package != "__main__" else frame.f_code.co_names)

    outer = sys.getprofile()
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(outer if callable(outer) else None)


def _keeps_data(block: Block, prover: Prover, lengths: RootLengths) -> bool:
    """Whether its updates may depend on the data, as those of a counter do not."""
    try:
        script, _ = prover.script_of(block, lengths)
        first, second = (prover.alone(block, script, lengths, name).updates for name in (0, 1))
    except Unreadable:
        return _changes_with_examples(block, lengths)
    return not all(map(field.are_same, first, second))


def _changes_with_examples(block: Block, lengths: RootLengths) -> bool:
    subgraph, sample = block.subgraph, block.sample
    assert sample is not None
    given = [
        proofs.examples_of(sample, proofs.sequence_of(subgraph, sample, lengths, name))
        for name in (0, 1)
    ]
    first, second = (examples.values_of(subgraph, x, lambda _, scope: scope.kept()) for x in given)
    return not (first and second and all(map(np.array_equal, first, second)))


def _loss_kinds(
    block: Block, prover: Prover, lengths: RootLengths, operands: Sequence[Symbols]
) -> tuple[LossKind, ...]:
    """By how each grows when a sequence is there twice, or is twice as long."""
    subgraph, sample = block.subgraph, block.sample
    assert sample is not None
    pairs = list(zip(operands, sample.operands, strict=True))
    twice = [np.concatenate([x, x]) if own.is_batched else x for x, own in pairs]
    longer = list(operands)
    for i, slot in enumerate(subgraph.operands):
        for axis in slot.times:
            longer[i] = np.concatenate([longer[i]] * 2, axis)
    batches = [
        ([lengths], operands),
        ([lengths] * 2, twice),
        ([tuple(2 * n for n in lengths)], longer),
    ]

    exact: list[list[Symbols]] = []
    with contextlib.suppress(Unreadable):
        script, _ = prover.script_of(block, lengths)
        readings = [
            proofs.read(block, Arrangement(subgraph.roots, own), None, script)[0]
            for own, _ in batches
        ]
        exact = [
            x.on(given, [0, 0]).losses for x, (_, given) in zip(readings, batches, strict=True)
        ]

    @functools.cache
    def sizes(batch: int) -> list[float]:
        given = proofs.examples_of(sample, batches[batch][1])
        found = examples.values_of(subgraph, given, lambda _, scope: scope.losses)
        return [abs(float(x.sum())) for x in found or ()]

    def grows(batch: int, i: int) -> bool:
        """Where algebra does not say, as for a root of a sum, an example decides."""
        for factor in (1, 2) if exact and i < len(exact[batch]) else ():
            if field.are_same(apply("mul", exact[0][i], factor), exact[batch][i]):
                return factor == 2
        return i >= min(len(sizes(batch)), len(sizes(0))) or sizes(batch)[i] > 1.5 * sizes(0)[i]

    return tuple(
        LossKind.SUM
        if grows(1, i)
        else LossKind.MEAN_OF_SEQUENCES
        if grows(2, i)
        else LossKind.MEAN_OF_STEPS
        for i in range(len(exact[0] if exact else sizes(0)))
    )
