"""Stands for a model's `train_function` or its kin, and has one of those for each number of rows.

Under XLA the rows are fixed when a step is traced. So the host counts each batch first.
"""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import keras
import numpy as np

from keras_seqops import _overflow
from keras_seqops._backends import tracing
from keras_seqops._models import keras_versions
from keras_seqops._models.fallback.refusals import NeedsOwnLength
from keras_seqops._models.graph.overrides import fixed, overridden
from keras_seqops._models.plan import outputs, rows
from keras_seqops._models.program import bins
from keras_seqops._models.training import lengths
from keras_seqops._models.training.buckets import Buckets
from keras_seqops._models.training.inputs import Inputs
from keras_seqops._stock import causes

_BYPASSED = (
    "The `{}` of {!r} calls no converted model, so the padding would count. Have it call `self`, "
    "or convert the models that it calls."
)


class Sized:
    def __init__(self, model: keras.Model, kind: str, make: Callable[[Any], None]) -> None:
        """`make(model)` gives it the function of this `kind`: "train", "test" or "predict"."""
        self._model, self._kind, self._make = model, kind, make
        self._step: Callable[..., Any] = getattr(model, f"{kind}_step")
        self._functions: dict[Hashable, Callable[..., Any]] = {}
        self._buckets = Buckets()
        self._fits_bins = False  # the rows are chosen so that each batch does
        self._may_raise = False  # for a fault of a batch, while it runs
        self._can_use_xla = True  # until some code needs each sequence at its own length
        self.variants: dict[Hashable, Sized] = {}

    def with_step(self, change: Callable[[Callable[..., Any]], Callable[..., Any]]) -> "Sized":
        """The same around another step. It lasts as long as this one."""
        if change not in self.variants:
            self.variants[change] = Sized(self._model, self._kind, self._make)
            self.variants[change]._step = change(self._step)
        return self.variants[change]

    def __call__(self, *arguments: Any) -> Any:
        model, (*state, source) = self._model, arguments
        # Without `jit`, JAX would still compile each op for each new number of rows.
        counts_rows = model.jit_compile or tracing.compiles_each_op()
        if model.run_eagerly or not (counts_rows or model._runner().has_second_axis):
            return self._run({}, *arguments)
        again: Callable[[], Any]  # gives the batches each time
        if isinstance(source, (list, tuple)):
            batches, again = source, lambda: source
        else:
            is_stacked = (
                bool(state) and keras_versions.stacks_steps() and model.steps_per_execution > 1
            )
            taken = list(itertools.islice(source, 1 if is_stacked else model.steps_per_execution))
            if not taken:
                raise StopIteration
            batches, again = _unstacked(taken[0]) if is_stacked else taken, taken.__iter__
        try:
            return self._run(self.rows_for(batches), *state, again())
        except ValueError as error:
            if not (self._uses_xla and any(isinstance(x, NeedsOwnLength) for x in causes(error))):
                raise
        self._can_use_xla = False
        self._functions.clear()
        return self._run(self.rows_for(batches), *state, again())

    @property
    def _uses_xla(self) -> bool:
        return self._can_use_xla and bool(self._model.jit_compile)

    def _run(self, chosen: rows.Rows | None, *arguments: Any) -> Any:
        """JAX hands the weights to the step, and they are lost if that fails."""
        is_new = _key(chosen) not in self._functions
        *state, source = arguments
        if state and is_new:
            # The variables are empty during a loop, and Keras reads their shardings here.
            with keras.StatelessScope(self._paired(state[0])):
                self._function(chosen)
        function = self._function(chosen)
        if not state:
            return function(source)
        checks = _overflow.checks_traced()
        try:
            if not (is_new or self._may_raise):
                return function(*arguments)
            results = tracing.on_copies(function, state[0], source)
        except StopIteration:
            raise
        except Exception:
            for variable, value in self._paired(state[0]):
                variable.assign(value)
            raise
        self._may_raise |= _overflow.checks_traced() != checks
        return results

    def _paired(self, state: Any) -> list[tuple[keras.Variable, Any]]:
        model = self._model
        lists = [model.trainable_variables, model.non_trainable_variables]
        lists += [model.optimizer.variables] if self._kind == "train" else []
        groups = zip([*lists, model.metrics_variables], state, strict=False)
        return [pair for group in groups for pair in zip(*group, strict=True)]

    def rows_for(self, batches: Any) -> rows.Rows | None:
        """None if a batch must run eagerly."""
        counts: dict[Any, list[tuple[np.ndarray, tuple[int, ...]]]] = {}
        given: rows.Rows = {}
        for batch in batches:
            x = keras.utils.unpack_x_y_sample_weight(batch)[0]
            parts = tracing.local_batches(self._model, x)
            for inputs in filter(None, map(self._read, [x] if parts is None else parts)):
                given = inputs.conversion.given_sizes()
                if parts is None:  # no process sees the whole batch, and all must choose alike
                    return given
                if inputs.has_second_padding():
                    return None
                if not self._functions:
                    self._fits_bins |= inputs.conversion.uses_bins(self._kind == "train")
                for padding, steps, shape in inputs.counted():
                    counts.setdefault(padding, []).append((steps, shape))
        if not (self._uses_xla or tracing.compiles_each_op()):
            return {}
        return {
            own: self._size(own, found, given.get(own, -1), is_only=len(counts) == 1)
            for own, found in counts.items()
        }

    def _read(self, x: Any) -> Inputs | None:
        runner, (x, known) = self._model._runner(), lengths.split(x)
        inputs = runner.read(x, x)
        if inputs is None or not known:
            return inputs
        return inputs._replace(known=runner.read(lengths.like(x, "x", known), x).given)

    def _size(
        self, padding: Any, batches: list[tuple[np.ndarray, Any]], given: int, is_only: bool
    ) -> int:
        needed, shapes = max(int(n.sum()) for n, _ in batches), frozenset(s for _, s in batches)
        capacity = max(batch * width for batch, width in shapes)

        def fits(size: int) -> bool:
            return not self._fits_bins or all(
                size >= batch * width or bins.fit(steps, size, width)
                for steps, (batch, width) in batches
            )

        if needed <= given and fits(given):
            return given
        while not fits(size := self._buckets.rows_for(needed, capacity, (padding, shapes))):
            needed = size + 1
        if is_only:  # with several, each combination of their sizes would be compiled
            self._buckets.observe(needed, (padding, shapes))
        return size

    def _function(self, chosen: rows.Rows | None) -> Callable[..., Any]:
        key, name = _key(chosen), f"{self._kind}_function"
        if key not in self._functions:

            @tracing.as_written
            def step(*arguments: Any) -> Any:
                before = outputs.last()
                with rows.chosen(chosen or {}, self._fits_bins):
                    results = lengths.run_step(self._model, self._step, *arguments)
                if tracing.can_run_eagerly() and outputs.last() is before:
                    raise ValueError(_BYPASSED.format(f"{self._kind}_step", self._model.name))
                return results

            made: list[Callable[..., Any]] = []
            members = {
                f"{self._kind}_step": _Method(
                    step, getattr(type(self._model), f"{self._kind}_step")
                ),
                name: property(lambda _: None, lambda _, function: made.append(function)),
                "jit_compile": fixed(self._uses_xla),
                "run_eagerly": fixed(self._model.run_eagerly or chosen is None),
            }
            self._make(overridden(self._model, **members))
            self._functions[key] = made[-1]
        return self._functions[key]


class _Method:
    """Wins over an attribute of the instance. Keras also looks it up on the class.

    On torch it compiles more of a step that it finds to be its own there. NNX mode calls it there.
    """

    def __init__(self, function: Callable[..., Any], stock: Callable[..., Any]) -> None:
        self._function, self._stock = function, stock

    def __get__(self, model: keras.Model | None, _: Any = None) -> Callable[..., Any]:
        if model is not None:
            return self._function
        is_called = keras.config.backend() == "jax"
        return (lambda _, *arguments: self._function(*arguments)) if is_called else self._stock

    def __set__(self, model: keras.Model, _: Any) -> None:
        raise AttributeError("The step of a compiled function cannot change.")


def _key(chosen: rows.Rows | None) -> Hashable:
    return None if chosen is None else frozenset(chosen.items())


def _unstacked(batch: Any) -> list[Any]:
    """On JAX, the batches of one execution come as one, or as a list if their shapes differ."""
    if isinstance(batch, list) and type(batch) is not list:
        return batch
    count = len(next(x for x in keras.tree.flatten(batch) if x is not None))
    return [
        keras.tree.map_structure(lambda x, i=i: x if x is None else x[i], batch)
        for i in range(count)
    ]
