"""The one way of probing: a way must give made-up sequences what each gets alone."""

import contextlib
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_seqops._backends import arrays, autodiff, tracing
from keras_seqops._layout import Tensor, padded
from keras_seqops._models.fallback import hooks
from keras_seqops._models.fallback.alone import Group, LossKind, Traits, joined_losses
from keras_seqops._models.fallback.job import Job
from keras_seqops._models.fallback.parts import Script, stock_parts, without_noise
from keras_seqops._models.fallback.refusals import raise_unless_refusal
from keras_seqops._models.fallback.region import Region
from keras_seqops._models.fallback.samples import (
    Sample,
    has_nan,
    holds_features,
    to_numpy,
    to_tensors,
)
from keras_seqops._models.fallback.scopes import Shaken, is_seed, unit_gains
from keras_seqops._models.fallback.ways import OPENED, UNTOUCHED, Way
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.program.frames import Run
from keras_seqops._models.rules.recurrent import has_batch_statistics

RootLengths = tuple[int, ...]  # of one sequence

_TOLERANCES = {"float16": 8e-3, "bfloat16": 5e-2}
_ON_CPU, _ON_ACCELERATOR = 1e-4, 4e-3
_SWITCHES = 3  # that take every combination; more of them repeat these
_FRAMEWORKS = {"keras", "keras_seqops", "jax", "jaxlib", "numpy", "tensorflow", "torch"}
_SIZE_NAMES = {"shape", "get_shape", "size", "numel", "len"}


class Outcome(NamedTuple):
    """Of one run."""

    results: list[Any]
    losses: list[np.ndarray]
    updates: list[tuple[keras.Variable, np.ndarray]]
    variables: list[keras.Variable]  # those that it read
    switch_count: int
    gradients: list[np.ndarray]


class Verdict(NamedTuple):
    values: bool  # and gradients
    side_effects: bool  # losses and updates


FAILED = Verdict(False, False)


@dataclasses.dataclass
class Batch:
    """Made-up sequences, padded at the end with zeros."""

    region: Region
    sample: Sample
    sequences: Sequence[RootLengths]
    switches: tuple[bool, ...] = ()

    def __post_init__(self) -> None:
        roots = self.region.roots
        self.lengths = {
            t: np.array([t.length(own[roots.index(t.root)]) for own in self.sequences])
            for t in self.region.timelines
        }
        self.arrays = self.sample.drawn(self.region, self.lengths)
        self._alone: dict[Any, Outcome | None] = {}
        self._switched: dict[tuple[bool, ...], Batch] = {}

    def cropped(self, rows: Sequence[int]) -> list[np.ndarray]:
        """Some sequences, which have one length."""
        results = []
        for i, (slot, x) in enumerate(zip(self.region.operands, self.arrays, strict=True)):
            x = x[list(rows)] if self.sample.is_batched(self.region, i) else x
            for axis, timeline in slot.times.items():
                x = x.take(range(self.lengths[timeline][rows[0]]), axis)
            results.append(x)
        return results

    def alone(self, row: int, watched: tuple[int, ...] | None = None) -> Outcome | None:
        """With the gradients of the `watched` results."""
        if (row, watched) not in self._alone:
            self._alone[row, watched] = stock_outcome(self, self.cropped([row]), watched)
        return self._alone[row, watched]

    def with_each_switch(self, row: int = 0) -> list["Batch"]:
        """Itself, and again for each setting of the code's switches that gives `row` a result."""
        outcome = self.alone(row)
        count = min(outcome.switch_count, _SWITCHES) if outcome else 0
        for switches in itertools.product((False, True), repeat=count) if count else ():
            if switches not in self._switched:
                self._switched[switches] = dataclasses.replace(self, switches=switches)
        return [self, *(x for x in self._switched.values() if _is_finite(x.alone(row)))]


def _is_finite(outcome: Outcome | None) -> bool:
    if outcome is None:
        return False
    found = [*outcome.results, *outcome.losses]
    return all(np.isfinite(x).all() for x in found if x is not None and "float" in x.dtype.name)


def stock_outcome(
    batch: Batch, given: Sequence[np.ndarray], watched: tuple[int, ...] | None = None
) -> Outcome | None:
    def function(tensors: list[Tensor]) -> list[Tensor]:
        with hooks.handled(stock_parts(batch.region), without_noise):
            return batch.region(tensors)

    return _outcome(
        batch, function, given, watched and (lambda results: [results[i] for i in watched])
    )


def _outcome(
    batch: Batch,
    function: Callable[[list[Tensor]], Any],
    given: Sequence[np.ndarray],
    watched: Any,
) -> Outcome | None:
    """None if it fails. The gradients are of the tensors that `watched(results)` picks."""
    floats = [i for i, x in enumerate(given) if "float" in x.dtype.name]
    scopes: list[Shaken] = []

    def total(others: list[Tensor], gains: Tensor, *chosen: Tensor) -> tuple[Tensor, Any]:
        operands = list((dict(enumerate(others)) | dict(zip(floats, chosen, strict=True))).values())
        scopes.append(scope := Shaken(gains, batch.region.layers(), batch.switches))
        with scope, quietly():
            results = function(operands)
        value = arrays.full((), 0, "float32")
        for x in watched(results) if watched and results else ():
            if "float" in arrays.dtype(x):
                weights = 0.7 + np.cos(np.arange(math.prod(x.shape), dtype="float32") * 0.7)
                weights = arrays.convert(weights.reshape(tuple(x.shape)))
                value = value + keras.ops.sum(arrays.cast(x, "float32") * weights)
        scope.state_mapping.clear()
        return value, (results, scope.losses, [x for _, x in scope.updates.values()])

    def whole(gains: Tensor, tensors: list[Tensor]) -> Any:
        arguments = [gains, *(tensors[i] for i in floats)]
        if watched:
            return autodiff.gradients(functools.partial(total, tensors), arguments)
        return total(tensors, *arguments)[1], []

    try:
        found = tracing.run_once(whole, unit_gains(), to_tensors(given))
        (results, losses, values), gradients = keras.tree.map_structure(
            lambda x: x if x is None else to_numpy(x), found
        )
    except Exception as error:  # code fails in any way on data that it was not written for
        raise_unless_refusal(error)
        return None
    scope = scopes[-1]
    updates = list(zip((variable for variable, _ in scope.updates.values()), values, strict=True))
    read = list(scope.read.values())
    return results and Outcome(results, losses, updates, read, scope.switch_count, gradients)


def shapes_of(region: Region, given: Sequence[np.ndarray]) -> list[tuple[int, ...]] | None:
    def function(gains: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        with Shaken(gains, region.layers()):
            return region(tensors)

    try:
        return [
            tuple(x.shape) for x in tracing.shapes_only(function, unit_gains(), to_tensors(given))
        ]
    except Exception as error:
        raise_unless_refusal(error)
        return None


def judge(
    job: Job,
    way: Way,
    script: Script,
    traits: Traits,
    batch: Batch,
    rows: Sequence[int],
    spare_rows: int | None,
    with_gradients: bool,
) -> Verdict:
    """Compares some `rows` of the batch. Losses and updates can be compared only for all rows."""
    side_effects = True
    for each in batch.with_each_switch(rows[-1]):
        verdict = _judge(
            job, way, script, traits, each, rows, spare_rows, with_gradients and each is batch
        )
        if not verdict.values:
            return FAILED
        side_effects &= verdict.side_effects
    return Verdict(True, side_effects)


def _judge(
    job: Job,
    way: Way,
    script: Script,
    traits: Traits,
    batch: Batch,
    rows: Sequence[int],
    spare_rows: int | None,
    with_gradients: bool,
) -> Verdict:
    tolerance = _tolerance(job.region, batch)
    if traits.is_random:
        return _judge_random(job, way, batch, tolerance)
    alone = {row: found for row in rows if (found := batch.alone(row))}
    if not alone:
        return FAILED
    # The gradients are those of the longest sequence with padding.
    row = max(
        alone, key=lambda i: batch.sequences[i] * (batch.sequences[i] != max(batch.sequences))
    )
    batched = tuple(i for i, times in enumerate(job.times) if times is not None)
    reference = batch.alone(row, batched) if with_gradients else None
    # A checkpoint defeats the probe's backward pass, and would run again without our rules.
    may_run_again = with_gradients and reference is None and not tracing.compiles_each_op()
    if may_run_again and way not in (UNTOUCHED, OPENED) and stock_parts(job.region):
        return FAILED

    def watched(results: list[Tensor]) -> list[Tensor]:
        shapes = [np.shape(x) for x in alone[row].results]
        return [results[i][row : row + 1][tuple(map(slice, shapes[i]))] for i in batched]

    found = _outcome(
        batch,
        _through(job, way, script, batch, spare_rows),
        batch.arrays,
        watched if reference else None,
    )
    if found is None or not all(
        _same_sequence(job, found, i, own, tolerance) for i, own in alone.items()
    ):
        return FAILED
    if reference and not _same_gradients(batch, row, found, reference, min(20 * tolerance, 0.25)):
        return FAILED
    if len(rows) < len(batch.sequences):
        return Verdict(True, True)
    groups = [Group(np.array([i]), own.results, own.losses) for i, own in alone.items()]
    losses = joined_losses(groups, traits.losses, batch.lengths[job.region.timelines[0]])
    same_losses = _close(sum(map(np.sum, found.losses)), sum(map(to_numpy, losses)), 10 * tolerance)
    return Verdict(
        True, same_losses and _same_updates(batch, found, list(alone.values()), tolerance)
    )


def _started(batch: Batch, spare_rows: int | None) -> Run:
    run = Run()
    for root, lengths in zip(batch.region.roots, np.transpose(batch.sequences), strict=True):
        places = padded(
            len(lengths), int(lengths.max()), 1, arrays.as_index(arrays.convert(lengths, "int32"))
        )
        run.start(root, places, None if spare_rows is None else int(lengths.sum()) + spare_rows)
    return run


def _through(
    job: Job, way: Way, script: Script, batch: Batch, spare_rows: int | None
) -> Callable[[list[Tensor]], Any]:
    """The way as a function of padded tensors. The results' lengths follow the results."""

    def function(tensors: list[Tensor]) -> Any:
        run, operands = _started(batch, spare_rows), job.region.operands
        given = [run.packed(x, slot.times) for slot, x in zip(operands, tensors, strict=True)]
        results = way.function(job, run, given, script, True)
        if results is None:
            return None
        pairs = zip(results, job.times, strict=True)
        results = [
            None if times is None else run.marked(run.padded(x, times)) for x, times in pairs
        ]
        return [*results, *(run[t].lengths for times in job.times for t in (times or {}).values())]

    return function


def _same_sequence(job: Job, found: Outcome, row: int, alone: Outcome, tolerance: float) -> bool:
    every_length = iter(found.results[len(job.times) :])
    for x, own, times in zip(found.results, alone.results, job.times, strict=False):
        if times is not None:
            lengths = {axis: int(next(every_length)[row]) for axis in times}
            ours = x[row : row + 1][tuple(slice(lengths.get(axis)) for axis in range(x.ndim))]
            if not _close(ours, own, tolerance):
                return False
    return True


def _same_gradients(
    batch: Batch, row: int, found: Outcome, alone: Outcome, tolerance: float
) -> bool:
    floats = [i for i, x in enumerate(batch.arrays) if "float" in x.dtype.name]
    for i, ours, own in zip([None, *floats], found.gradients, alone.gradients, strict=False):
        wanted = own.astype("float64")
        if i is not None and batch.sample.is_batched(batch.region, i):
            wanted = np.zeros(ours.shape)
            wanted[row : row + 1][tuple(map(slice, own.shape))] = own
        scale = max(
            np.abs(x.astype("float64")).max(initial=0) for x in (own, alone.gradients[0] * 1e-2)
        )
        if not _close(ours, wanted, tolerance, scale):
            return False
    return True


def _same_updates(batch: Batch, found: Outcome, alone: list[Outcome], tolerance: float) -> bool:
    """Right if the data does not matter, or if they are those of all steps end to end."""
    ours = _kept(found)
    if all(_all_close(ours, _kept(own), tolerance) for own in alone):
        return True
    every = [batch.cropped([row]) for row in range(len(batch.sequences))]
    joined = [
        np.concatenate(parts, slot.axis) if slot.is_packed else parts[0]
        for slot, *parts in zip(batch.region.operands, *every, strict=True)
    ]
    own = stock_outcome(batch, joined)
    return own is not None and _all_close(ours, _kept(own), tolerance)


def _judge_random(job: Job, way: Way, batch: Batch, tolerance: float) -> Verdict:
    """Other shapes draw other numbers. So the shapes stay, and only the padding changes."""
    if way is not UNTOUCHED or job.sample is None:
        return FAILED
    noisy = [x.copy() for x in job.sample.arrays]
    for slot, x in zip(job.region.operands, noisy, strict=True):
        if slot.is_packed and holds_features(x[0]):
            x[-1] = x[0] * 3
    first, second = (
        _outcome(
            batch,
            _through(dataclasses.replace(job, sample=sample), way, Script(), batch, 0),
            batch.arrays,
            None,
        )
        for sample in (job.sample, dataclasses.replace(job.sample, arrays=noisy))
    )
    if first is None or second is None or not _all_close(first.results, second.results, tolerance):
        return FAILED
    same = _all_close([*first.losses, *_kept(first)], [*second.losses, *_kept(second)], tolerance)
    return Verdict(True, same)


def knows_only_positions(job: Job, batch: Batch) -> bool:
    """Whether a step's results depend on nothing but that step and its number.

    The batch has three sequences of one length. The last becomes a mix of the others.
    """
    region, tolerance, (width,) = job.region, _tolerance(job.region, batch), batch.sequences[0]
    choice = np.random.default_rng(0).permutation(width) % 2

    def mixed(x: np.ndarray, axis: int) -> np.ndarray:
        return np.moveaxis(np.moveaxis(x, axis, 1)[choice, np.arange(width)], 0, axis - 1)

    given = [x.copy() for x in batch.arrays]
    for slot, x in zip(region.operands, given, strict=True):
        if slot.times:
            x[2] = mixed(x, slot.axis)
    axes, whole = [next(iter(times or ())) for times in job.times], stock_outcome(batch, given)
    if whole is None or not _all_close(
        [x[2] for x in whole.results], list(map(mixed, whole.results, axes)), tolerance
    ):
        return False
    for count in 1, width // 2 + 1:
        cut = [
            x.take(range(count), slot.axis) if slot.times else x
            for slot, x in zip(region.operands, batch.cropped([0]), strict=True)
        ]
        first = [x[:1].take(range(count), a) for x, a in zip(whole.results, axes, strict=True)]
        found = stock_outcome(batch, cut)
        if found is None or not _all_close(found.results, first, tolerance):
            return False
    return True


def traits_of(batch: Batch) -> Traits:
    """The first two sequences have one length, and the third has another."""
    region, one, other = batch.region, batch.alone(0), batch.alone(2)
    if one is None or other is None:
        return Traits()
    tolerance, names, statistics = _tolerance(region, batch), set[str](), []

    def note(layer: Any, method: Any, args: Any, kwargs: Any) -> Any:
        statistics.append(kwargs.get("training") and has_batch_statistics(layer))
        return without_noise(layer, method, args, kwargs)

    def watched(tensors: list[Tensor]) -> list[Tensor]:
        with hooks.handled(stock_parts(region), note), _names_read(names):
            return region(tensors)

    def count_losses(each: Batch) -> int:
        outcome = each.alone(2)
        return sum(bool(x.any()) for x in outcome.losses) if outcome else 0

    both = _outcome(batch, watched, batch.cropped([0, 1]), None)
    is_random = any(is_seed(variable) for variable, _ in one.updates)
    firsts = [
        x[:1] if np.shape(x)[1:] == np.shape(y)[1:] and np.ndim(x) else y
        for x, y in zip((both or one).results, one.results, strict=True)
    ]
    return Traits(
        _loss_kinds(max(batch.with_each_switch(2), key=count_losses), 2),
        is_random,
        both is None or not (is_random or _all_close(firsts, one.results, tolerance)),
        any(statistics)
        or not all(_all_close(_kept(one), _kept(x), tolerance) for x in (other, both or one)),
        bool(_kept(one)),
        both is None or not _SIZE_NAMES.isdisjoint(names),
        one.variables,
    )


def _loss_kinds(batch: Batch, row: int) -> tuple[LossKind, ...]:
    """By how each grows when a sequence is there twice, or is twice as long."""
    short = batch.alone(row)
    if short is None or not short.losses:
        return ()
    longer = batch.cropped([row])
    for i, slot in enumerate(batch.region.operands):
        for axis in slot.times:
            longer[i] = np.concatenate([longer[i]] * 2, axis)
    outcomes = [stock_outcome(batch, given) for given in (batch.cropped([row, row]), longer)]

    def grows(outcome: Outcome | None, i: int) -> bool:
        losses = outcome.losses if outcome else []
        return i >= len(losses) or abs(losses[i].sum()) > 1.5 * abs(short.losses[i].sum())

    return tuple(
        LossKind.SUM
        if grows(outcomes[0], i)
        else LossKind.MEAN_OF_SEQUENCES
        if grows(outcomes[1], i)
        else LossKind.MEAN_OF_STEPS
        for i in range(len(short.losses))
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


def _kept(outcome: Outcome) -> list[np.ndarray]:
    return [x for variable, x in outcome.updates if not is_seed(variable)]


def _tolerance(region: Region, batch: Batch) -> float:
    layers = region.layers()
    dtypes = [*(x.dtype.name for x in batch.arrays), *(layer.compute_dtype for layer in layers)]
    on_cpu = tracing.host_values(arrays.full((1,), 0, "float32"), wait=False) is not None
    # A switch that is on may be a large factor, which magnifies rounding.
    least = _ON_CPU if on_cpu and not any(batch.switches) else _ON_ACCELERATOR
    return max(least, *(_TOLERANCES.get(dtype, 0) for dtype in dtypes))


def _all_close(ours: Sequence[Any], theirs: Sequence[Any], tolerance: float) -> bool:
    return len(ours) == len(theirs) and all(
        a is b or _close(a, b, tolerance) for a, b in zip(ours, theirs, strict=True)
    )


def _close(ours: Any, theirs: Any, tolerance: float, scale: float | None = None) -> bool:
    """NaN proves nothing, and the huge values of an additive mask must not hide the others."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape or "float" not in theirs.dtype.name:
        return np.array_equal(ours, theirs)
    ours, theirs = ours.astype("float64"), theirs.astype("float64")
    if scale is None:
        scale = np.abs(theirs).max(initial=0, where=np.abs(theirs) < 1e4)
    return not has_nan(theirs) and np.allclose(ours, theirs, tolerance, tolerance * scale + 1e-30)
