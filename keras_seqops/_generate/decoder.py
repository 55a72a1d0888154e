"""The stream of a model, cut in three: what a prompt needs once, each token, and only the last."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._generate.prompts import Prompts
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.graph.calls import record, values_in
from keras_seqops._models.graph.quiet import DROPPED_MASK, quietly
from keras_seqops._models.graph.watch import Watch
from keras_seqops._models.keras_versions import without_fixed_training
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Program, Slot, Step
from keras_seqops._models.streaming.chunks import Chunk, Clock, StreamRun, chunk_of, steps_from
from keras_seqops._models.streaming.program import StreamProgram

_KEPT = "_seqops_decoder"


def decoder_for(model: keras.Model, prompts: Prompts, longest: int) -> "Decoder":
    """The model keeps the last one, since planning and compiling take longer than a short text."""
    found = vars(model).get(_KEPT)
    if found is None or not found.suits(prompts, longest):
        unit = 2 ** max(longest.bit_length() - 3, 5)
        found = vars(model)[_KEPT] = Decoder(prompts, max(-(-longest // unit), 1) * unit)
    return found


class Decoder:
    def __init__(self, prompts: Prompts, history: int) -> None:
        model, self.history = prompts.graph, history
        self._inputs = model.outputs[-1], prompts.feed, prompts.masks
        with tracing.outside_traces():
            graph = without_fixed_training(record(model.inputs, model.outputs))
            stepped = [graph.inputs[i] for i in (prompts.feed, *prompts.masks)]
            stream = StreamProgram(
                graph, dict.fromkeys(stepped, 1), stepped[1:], history, "generate"
            )
        program, self._plan, self._root = stream.plan
        self._layers = [x for call in graph.calls for x in private.layers_in(call.operation)]
        self._feed = program.inputs[prompts.feed]
        self._masks = [program.inputs[i] for i in prompts.masks]
        self.padding_token = self._feed.never
        self._output = _scores_among(program.outputs, self._root)
        self._split(program, [program.inputs[i] for i in prompts.others])
        self._variables = [x for layer in self._layers for x in layer.variables]
        self._variables = list({id(x): x for x in self._variables}.values())
        self._watch = Watch(lambda: self._layers)
        self._settings = self._described()
        self._steps: dict[Any, Callable[..., Any]] = {}
        self._encode = tracing.compiled(
            lambda _, inputs: self._encoder(Run(), inputs), self._variables
        )

    def _described(self) -> list[Any]:
        return [self._watch.now().settings, [id(x) for own in self._layers for x in own.weights]]

    def suits(self, prompts: Prompts, longest: int) -> bool:
        last, *others = self._inputs
        is_same = prompts.graph.outputs[-1] is last and others == [prompts.feed, prompts.masks]
        return (
            is_same
            and longest <= self.history <= max(2 * longest, 64)
            and self._described() == self._settings
        )

    def _split(self, program: Program, others: list[Slot]) -> None:
        once, known, rest = list[Step](), set(others), list[tuple[int, Step]]()
        for number, step in enumerate(program.steps):
            given = values_in(step.arguments)
            if (
                given
                and known.issuperset(given)
                and step.results
                and not any(x.times for x in step.results)
            ):
                once.append(step)
                known.update(step.results)
            else:
                rest.append((number, step))
        self._memory = [x for x in values_in([step.arguments for _, step in rest]) if x in known]
        self._encoder = Program(others, once, self._memory)
        ragged = {x for x in self._memory if None in x.shape[1:]}
        self.pads_memory = all(x.shape[1:].count(None) == 1 for x in ragged) and all(
            number in self._plan.skip_padding or ragged.isdisjoint(values_in(step.arguments))
            for number, step in rest
        )
        body = [step for number, step in rest if number < self._plan.mixing_steps]
        head = [step for _, step in rest[len(body) :]]
        made = {x for step in head for x in step.results}
        between = [
            x for x in values_in([[step.arguments for step in head], self._output]) if x not in made
        ]
        self._body = Program([self._feed, *self._masks, *self._memory], body, between)
        self._head = Program(between, head, [self._output])

    def check(self, prompts: Prompts, longest: int, stops: frozenset[int]) -> None:
        for number, tokens in enumerate(prompts.tokens):
            if not np.any(tokens != self.padding_token):
                raise ValueError(f"Prompt {number} is empty, so there is nothing to continue.")
        for clock, count, name in self._plan.limits:
            if clock.table[min(longest, len(clock.table) // 2 - 1)] > count or (
                clock is self._root and longest > count
            ):
                raise ValueError(
                    f"The longest prompt and `max_new_tokens` take {longest} positions, but the "
                    f"table of {name!r} has {count}. Shorten one of them."
                )
        tables = [
            step.function.operation  # type: ignore[attr-defined]
            for step in self._body.steps + self._head.steps
            if self._is_lookup(step)
        ]
        tables = tables or [x for x in self._layers if isinstance(x, keras.layers.Embedding)]
        size = max((x.input_dim for x in tables), default=2**31)
        for number, tokens in enumerate(prompts.tokens):
            if tokens.max() >= size:
                raise ValueError(
                    f"Prompt {number} has the id {tokens.max()}, but the model knows {size} tokens."
                )
        known = self._output.shape[-1] or size
        if max(stops, default=0) >= max(known, size * bool(tables)):
            raise ValueError(f"`stop` has the id {max(stops)}, but the model knows {known} tokens.")

    def _is_lookup(self, step: Step) -> bool:
        is_table = isinstance(getattr(step.function, "operation", None), keras.layers.Embedding)
        return is_table and any(x.source is self._feed.source for x in values_in(step.arguments))

    def encoded(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """What the steps take of the other inputs of one prompt. It runs alone, without padding."""
        pairs = zip(inputs, self._encoder.inputs, strict=True)
        given = [arrays.convert(x[None].astype(slot.dtype)) for x, slot in pairs]
        with quietly(DROPPED_MASK):
            return (
                [keras.ops.convert_to_numpy(x)[0] for x in self._encode([], given)] if given else []
            )

    @property
    def memory_axes(self) -> list[int | None]:
        """Of each part that `encoded` gives, the axis whose size varies."""
        return [x.shape[1:].index(None) if None in x.shape[1:] else None for x in self._memory]

    def initial_state(self, count: int) -> list[Tensor]:
        return [keras.ops.zeros((count, *x.shape), x.dtype) for x in self._plan.states]

    def step(
        self,
        state: list[Tensor],
        ids: np.ndarray,
        counts: np.ndarray,
        is_new: Any,
        memory: Any,
        size: int | None,
    ) -> tuple[list[Tensor], np.ndarray]:
        """Uses up `state`. Gives the next, and the scores after the last token of each row.

        The rows that are `is_new` start again. `memory` has each part with its lengths, and `size`
        is enough for all tokens.
        """
        key = size, is_new is None, ids.shape[1] == 1
        if key not in self._steps:
            self._steps[key] = tracing.compiled(
                functools.partial(self._step, size),
                self._variables,
                is_frequent=ids.shape[1] == 1 and all(x.supports_jit for x in self._layers),
            )
        given = [arrays.convert(ids.astype(self._feed.dtype)), arrays.convert(counts, "int32")]
        given += [] if is_new is None else [arrays.convert(is_new)]
        with quietly(DROPPED_MASK):
            state, scores = self._steps[key](state, given, memory)
        return state, keras.ops.convert_to_numpy(scores)

    @tracing.as_written
    def _step(self, size: int | None, state: list[Tensor], given: list[Tensor], memory: Any) -> Any:
        ids, counts, *is_new = given
        state = [arrays.select(~is_new[0], x) for x in state] if is_new else state
        run = StreamRun(state, arrays.full(tuple(counts.shape), False, "bool"), 2**30)
        batch, width = ids.shape
        run.owns_state, before = True, arrays.as_index(state[0])
        run.known = {
            x: arrays.as_index(own) for x, (_, own) in zip(self._memory, memory, strict=True)
        }
        chunk = Chunk(run, batch, width, before, before + arrays.as_index(counts), size)
        run.packings[self._root], run.changed[0] = chunk, chunk.lengths
        masks = [chunk.packed(arrays.full((batch, width), 1, x.dtype), 1) for x in self._masks]
        between = self._body(run, [chunk.packed(ids, 1), *masks, *(x for x, _ in memory)])
        scores = self._head(run, _at_last_steps(run, self._head.inputs, between))[0]
        if self._output.times:
            scores = chunk_of(run, self._output.timeline).by_stream(scores, self._output.axis)[:, 0]
        following = [
            arrays.cast(x, spec.dtype)
            for x, spec in zip(run.changed, self._plan.states, strict=True)
        ]
        run.packings.clear()  # they point back at the run, and that cycle would keep the old state
        return following, run.marked(arrays.cast(scores, "float32"))


def _at_last_steps(run: Any, slots: list[Slot], tensors: list[Tensor]) -> list[Tensor]:
    """From here on, each chunk is only the last step of each stream."""
    chunks = {x.timeline: chunk_of(run, x.timeline) for x in slots if x.times}
    for clock, old in chunks.items():
        run.packings[clock] = Chunk(
            run, old.batch, 1, old.lengths - arrays.clip(old.counts, 0, 1), old.lengths
        )

    def last(slot: Slot, x: Tensor) -> Tensor:
        old = chunks[slot.timeline]
        return run.packings[slot.timeline].packed(
            steps_from(old.by_stream(x, slot.axis), old.counts - 1, 1), slot.axis
        )

    return [last(slot, x) if slot.times else x for slot, x in zip(slots, tensors, strict=True)]


def _scores_among(outputs: list[Slot], root: Clock) -> Slot:
    if len(outputs) != 1 or outputs[0].rank != 2 + len(outputs[0].times):
        raise ValueError(
            "`generate` needs a model with one output, of the shape (batch, time, tokens); this "
            f"one gives {[x.shape for x in outputs]}."
        )
    for clock in outputs[0].times.values():
        if not np.array_equal(clock.settled, root.settled):  # type: ignore[attr-defined]
            raise ValueError(
                "`generate` needs scores for each token as soon as that is there, but this model "
                'waits for later tokens or skips some. Give its windows `padding="causal"`.'
            )
    return outputs[0]
