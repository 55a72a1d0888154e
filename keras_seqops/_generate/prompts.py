"""Matches the prompts with the inputs of a model."""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._models.functional import structures_of
from keras_seqops._models.graph.calls import has_graph, is_converted, stock_of
from keras_seqops._models.graph.overrides import overridden
from keras_seqops._models.graph.quiet import quietly
from keras_seqops.data._batches import Sequences, read_part
from keras_seqops.data._labels import aligned

_GRAPH = "_seqops_graph"


class Prompts(NamedTuple):
    graph: keras.Model  # functional, on the model's layers
    feed: int  # among its inputs
    masks: tuple[int, ...]  # the inputs that mark the steps of `feed`
    tokens: list[np.ndarray]
    others: dict[int, list[np.ndarray]]  # the other inputs, for each prompt

    def inputs(self, number: int, tokens: np.ndarray) -> list[np.ndarray]:
        """For one whole text alone."""
        given = {i: rows[number] for i, rows in self.others.items()} | {self.feed: tokens}
        given |= dict.fromkeys(self.masks, np.ones_like(tokens))
        return [given[i][None].astype(x.dtype) for i, x in enumerate(self.graph.inputs)]


def read_prompts(model: keras.Model, prompts: Any, feed: Any) -> Prompts:
    parts = read_part("prompts", aligned({"prompts": prompts})[0], 0)
    graph = stock_of(model) if has_graph(stock_of(model)) else _graph_around(model, parts)
    structure = structures_of(graph)[0]
    names = sorted(structure) if isinstance(structure, dict) else [x.name for x in graph.inputs]
    carriers = _masks_by_input(model, names)
    free = [name for name in names if name not in carriers.values()]
    given = _by_name(parts, names, free)
    if len({len(rows) for rows in given.values()}) != 1:
        raise ValueError("All parts of `prompts` must have as many prompts.")
    fed = _fed(feed, free, names)
    for name in free:
        if (mask := carriers.get(name)) in given:
            given[name] = [
                x[real.astype(bool)] for x, real in zip(given[name], given[mask], strict=True)
            ]
    for name in free:
        if name in carriers:
            given[carriers[name]] = [np.ones(len(x), bool) for x in given[name]]
    tokens = [_ids(i, x) for i, x in enumerate(given[fed])]
    tokens = _without_padding(model, fed, tokens, getattr(_leaf(parts), "ndim", 0) == 2)
    own = [fed, carriers.get(fed)]
    others = {i: given[name] for i, name in enumerate(names) if name not in own}
    masks = tuple(i for i, name in enumerate(names) if name == own[1])
    return Prompts(graph, names.index(fed), masks, tokens, others)


def _leaf(parts: Any) -> Any:
    return keras.tree.flatten(parts)[0]


def _graph_around(model: keras.Model, parts: Any) -> keras.Model:
    """Of a subclassed model, whose inputs only the prompts show."""

    def like(x: Any) -> Any:
        rows = _rows(x)[0]
        is_tokens = isinstance(x, Sequences) or (rows.ndim == 1 and rows.dtype.kind in "iu")
        shape = (None, *rows.shape[1:]) if is_tokens else rows.shape
        dtype = keras.config.floatx() if rows.dtype.kind == "f" and rows.size else "int32"
        return shape, "bool" if rows.dtype == bool else dtype

    paths = keras.tree.flatten_with_path(parts)
    key = repr([(path, like(x)) for path, x in paths])
    if vars(model).get(_GRAPH, _Kept("", None)).key != key:
        inputs = [keras.Input(like(x)[0], dtype=like(x)[1]) for _, x in paths]
        given = keras.tree.pack_sequence_as(parts, inputs)
        scores = stock_of(model)(keras.tree.map_structure(_example, given), training=False)
        specs = keras.tree.map_structure(_with_any_steps, scores)
        # Keras would find the shapes with more steps than a table of positions may have.
        face = overridden(
            stock_of(model),
            compute_output_spec=lambda *_, **__: keras.tree.map_structure(_with_any_steps, specs),
        )
        with quietly():
            vars(model)[_GRAPH] = _Kept(key, keras.Model(given, face(given)))
    return vars(model)[_GRAPH].graph


def _example(like: keras.KerasTensor) -> Any:
    return keras.ops.ones([1, *(n or 4 for n in like.shape[1:])], like.dtype)


def _with_any_steps(x: Any) -> keras.KerasTensor:
    return keras.KerasTensor((*[None] * (len(x.shape) - 1), x.shape[-1]), arrays.dtype(x))


class _Kept:
    """Not a tuple, in which Keras would find the graph and save it."""

    def __init__(self, key: str, graph: Any) -> None:
        self.key, self.graph = key, graph


def _masks_by_input(model: keras.Model, names: list[str]) -> dict[str, str]:
    """As `unpad` was told, or else by names: "decoder_token_ids" has "decoder_padding_mask"."""
    told = model._unpad_options.mask if is_converted(model) else None
    if isinstance(told, dict):
        return {name: mask for name, mask in told.items() if {name, mask} <= set(names)}
    masks = [name for name in names if name.endswith("mask") or name == told]
    found: dict[str, str] = {}
    for mask in sorted(masks, key=len):
        prefix = (
            ""
            if len(names) == 2
            else mask.removesuffix("mask").removesuffix("padding_").rstrip("_")
        )
        found |= {name: mask for name in names if name not in masks and name.startswith(prefix)}
    return found


def _by_name(parts: Any, names: list[str], free: list[str]) -> dict[str, list[np.ndarray]]:
    if not isinstance(parts, dict):
        leaves = keras.tree.flatten(parts)
        parts = dict(zip(names if len(leaves) == len(names) else free, leaves, strict=False))
        parts = parts if len(parts) == len(leaves) else {}
    if not set(free) <= set(parts) <= set(names):
        raise ValueError(
            f"`prompts` must be a dict or tuple with a part for each of the inputs {free}. The "
            "prompts of one input go in a list."
        )
    return {name: _rows(x) for name, x in parts.items()}


def _rows(x: Any) -> list[np.ndarray]:
    return np.split(x.rows, x.starts[1:]) if isinstance(x, Sequences) else list(x)


def _fed(feed: Any, free: list[str], names: list[str]) -> str:
    if isinstance(feed, int) or (feed not in names and str(feed).isdigit()):
        feed = dict(enumerate(names)).get(int(feed), feed)
    if feed is None:
        feed = free[0] if len(free) == 1 else "decoder_token_ids"
    if feed not in free:
        raise ValueError(f"`feed` must name the input that gets the new tokens, one of {free}.")
    return feed


def _ids(number: int, x: np.ndarray) -> np.ndarray:
    if x.ndim != 1 or x.dtype.kind not in "iuf" or (x != np.round(x)).any() or (x < 0).any():
        raise ValueError(f"Prompt {number} must be a sequence of token ids; received {x!r}.")
    return x.astype("int64")


def _without_padding(
    model: keras.Model, name: str, tokens: list[np.ndarray], is_one_array: bool
) -> list[np.ndarray]:
    """One array has no lengths, so there the `value` of a converted model marks the padding."""
    value = model._unpad_options.value if is_converted(model) and is_one_array else None
    if (value := value.get(name) if isinstance(value, dict) else value) is None:
        return tokens
    return [
        x[np.maximum.accumulate(x != value) & np.maximum.accumulate(x[::-1] != value)[::-1]]
        for x in tokens
    ]
