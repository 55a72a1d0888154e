"""Keeps a prompt in each row. The tokens of new prompts share a step with those of the others."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._generate.decoder import Decoder
from keras_seqops._generate.prompts import Prompts
from keras_seqops._generate.sampling import Sampler
from keras_seqops._models.functional import structures_of

_WIDEST = 128  # tokens of one prompt in a step
_BUDGETS = 32, 128, 512  # tokens of all prompts in a step, where each shape is compiled
_COST_OF_A_STEP = 32  # reading the weights takes as long as this many tokens do
_MEMORY_UNIT = 16


@dataclasses.dataclass
class _Text:
    number: int
    waiting: np.ndarray  # the tokens that the model has not had yet
    draws: np.random.Generator
    new: list[int] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Rows:
    decoder: Decoder
    prompts: Prompts
    sampler: Sampler
    stops: frozenset[int]
    most_tokens: int
    most_rows: int

    def run(self) -> Iterator[tuple[int, list[int]]]:
        """The number of each prompt and its new tokens, as they end."""
        groups = collections.defaultdict(list)
        for number, tokens in enumerate(self.prompts.tokens):
            text = _Text(number, tokens, self.sampler.draws_of(number))
            if not self.most_tokens or self.decoder.padding_token in tokens.tolist():
                yield number, self._without_a_stream(text)
                continue
            shapes = tuple(rows[number].shape for rows in self.prompts.others.values())
            groups[() if self.decoder.pads_memory else shapes].append(text)
        for group in groups.values():
            yield from self._streamed(collections.deque(group))

    def _streamed(self, queue: collections.deque[_Text]) -> Iterator[tuple[int, list[int]]]:
        count, decoder = min(self.most_rows, len(queue)), self.decoder
        rows: list[_Text | None] = [None] * count
        state = decoder.initial_state(count)
        encoded = list[Any]([None] * count)
        memory = list[Any]()
        widest = min(_WIDEST, 2 ** (max(len(text.waiting) for text in queue) - 1).bit_length())
        while queue or any(rows):
            is_new = np.zeros(count, bool)
            for i in [i for i, text in enumerate(rows) if text is None][: len(queue)]:
                rows[i], is_new[i] = (first := queue.popleft()), True
                encoded[i] = decoder.encoded(
                    [own[first.number] for own in self.prompts.others.values()]
                )
            if is_new.any():
                memory = _padded(encoded, decoder.memory_axes, decoder.pads_memory)
            counts, width, size = _shares(
                [len(text.waiting) if text else 0 for text in rows], widest
            )
            ids = np.ones((count, width), "int64")
            for own, text, n in zip(ids, rows, counts, strict=True):
                if text:
                    own[:n], text.waiting = np.split(text.waiting, [n])
                    own[n:] = own[0] * bool(n)
            resets = is_new if width > 1 or is_new.any() else None
            state, scores = decoder.step(state, ids, counts, resets, memory, size)
            for i, text in enumerate(rows):
                if text and not len(text.waiting) and not self._goes_on(text, scores[i]):
                    rows[i] = None
                    yield text.number, text.new
                elif text and self.decoder.padding_token in text.waiting[:1].tolist():
                    rows[i] = None
                    yield text.number, self._without_a_stream(text)

    def _goes_on(self, text: _Text, scores: np.ndarray) -> bool:
        if (token := self.sampler.token(scores, text.draws)) in self.stops:
            return False
        text.new.append(token)
        text.waiting = np.array([token])
        return len(text.new) < self.most_tokens

    def _without_a_stream(self, text: _Text) -> list[int]:
        """For a text with a token that the model masks, which no stream can hold as a step."""
        graph, goes_on = self.prompts.graph, self.most_tokens > 0
        while goes_on:
            tokens = np.concatenate([self.prompts.tokens[text.number], text.new])
            inputs = list(map(arrays.convert, self.prompts.inputs(text.number, tokens)))
            scores = graph(
                keras.tree.pack_sequence_as(structures_of(graph)[0], inputs), training=False
            )
            scores = keras.ops.convert_to_numpy(
                arrays.cast(keras.tree.flatten(scores)[0], "float32")
            )
            goes_on = self._goes_on(text, scores[0, -1] if scores.ndim > 2 else scores[0])
        return text.new


def _shares(waiting: Sequence[int], widest: int) -> tuple[np.ndarray, int, int | None]:
    """The tokens that each row feeds, the width of that step, and its rows if packing saves any."""
    counts, rows = np.minimum(waiting, widest), len(waiting)
    width, size = int(counts.max()), int(counts.sum())
    if width > 1:
        is_compiled = tracing.compiles_each_shape()
        budget = min(
            _BUDGETS, key=lambda n: max(-(-(size - rows) // n), 1) * (n + rows + _COST_OF_A_STEP)
        )
        budget = budget if is_compiled else 4 * _BUDGETS[-1]
        more = np.minimum(counts, budget) - (counts > 0)  # than the one that each row gets
        counts = (counts > 0) + np.clip(budget - (more.cumsum() - more), 0, more)
        width, size = (
            (min(widest, budget), budget + rows)
            if is_compiled
            else (int(counts.max()), int(counts.sum()))
        )
    return counts, width, size if width > 1 and size < rows * width else None


def _padded(encoded: list[list[np.ndarray]], axes: list[int | None], rounds: bool) -> list[Any]:
    """Each part for all rows, with its lengths."""
    found = []
    for axis, parts in zip(axes, zip(*encoded, strict=True), strict=True):
        lengths = np.array([x.shape[axis or 0] if x.ndim else 0 for x in parts], "int32")
        if axis is not None and rounds:
            size = -(-lengths.max() // _MEMORY_UNIT) * _MEMORY_UNIT
            margins = np.eye(parts[0].ndim, dtype=int)[axis]
            parts = tuple(
                np.pad(x, np.outer(margins, [0, size - n]))
                for x, n in zip(parts, lengths, strict=True)
            )
        found.append((arrays.convert(np.stack(parts)), arrays.convert(lengths)))
    return found
