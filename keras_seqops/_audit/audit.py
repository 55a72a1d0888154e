"""The entry point."""

from typing import Any

import keras

from keras_seqops._audit import batches
from keras_seqops._audit.converted import entries_of
from keras_seqops._audit.reading import read_model, read_padding
from keras_seqops._audit.replay import Replay, flattened
from keras_seqops._audit.report import Report
from keras_seqops._backends import tracing
from keras_seqops._core.pairs import Padded
from keras_seqops._models.graph.calls import is_converted, shows_its_graph
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.plan.diagnostics import Entry
from keras_seqops._text import is_text, preprocessed


def audit(
    model: keras.Model, x: Any, *, mask: Any = None, lengths: Any = None, value: Any = None
) -> Report:
    """Says whether padding changes a model's results, and in which layers.

    It runs the batch as given, padded wider, padded on the other side, and each sequence alone,
    all for inference. A converted model is compared with its stock model on each sequence alone.
    It changes no weight or state.

    Args:
        model: A built Keras model. A subclassed one gets the verdict, without the layers.
        x: One batch, as the model takes it. A few sequences of different lengths are enough.
            With a preprocessor, it may be strings.
        mask: As for `unpad`, or the mask itself.
        lengths: As for `unpad`, or the lengths themselves.
        value: As for `unpad`.

    Returns:
        A report with `ok`, `fill` (the share of real steps) and `findings`: in graph order, one
        for each layer where a difference arises, with its `layer`, `difference` and `reason`.
        For a converted model, `layers` says how each `layer` `runs` ("packed", "padded" or
        "alone") and for what `reason`. Printed, it is a short table with the cure.

    Example:

    >>> import keras, keras_seqops, numpy as np
    >>> model = keras.Sequential([
    ...     keras.Input((None, 1)),
    ...     keras.layers.GlobalMaxPooling1D(name="largest"),
    ... ])
    >>> keras_seqops.audit(model, np.array([[[-3.0], [0.0]]]), value=0)
    Padding changes the results, by up to 3. 50% of the steps are real.
      layer    difference  reason
      largest  3           reads the padding
    Weights that were trained with padding may rely on it, so evaluate after converting.
    Cure: model = keras_seqops.unpad(model, value=0)
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"`audit` takes a Keras model; received {type(model).__name__}.")
    if not model.built:
        raise ValueError(f"`audit` needs a built model, and {model.name!r} is not. Call it once.")
    if isinstance(x, Padded) and len(getattr(model, "inputs", [x])) == 1:
        x, lengths = x
    if is_text(x):
        x, named = preprocessed(model, x)
        is_told = is_converted(model) or not (mask is None and lengths is None and value is None)
        mask = mask if is_told else named or None
    options = {"mask": mask, "lengths": lengths, "value": value}
    has_layers = shows_its_graph(model)
    if is_converted(model) and all(x is None for x in options.values()):
        options = model._unpad_options.padding
    with quietly(), tracing.checked_lookups():
        graph, inputs, data = read_model(model, x)
        groups = read_padding(graph, inputs, data, options)
        graph = flattened(graph)
        size = len(groups[0].real)
        rows = [row for row in range(size) if all(group.real[row].any() for group in groups)]
        if not rows:
            raise ValueError("`x` holds no real step, so there is nothing to compare.")
        copies = (
            size if any(getattr(call.operation, "stateful", False) for call in graph.calls) else 1
        )
        alone = {row: batches.alone(data, groups, row, copies) for row in rows}
        is_fixed = any(x.shape[1] is not None for group in groups for x in group.fills)
        replay = Replay(batches.variants(data, groups), alone, is_fixed or not has_layers)
        for each in graph.calls:
            replay.run(each)
        layers = entries_of(model, graph, replay.stock[0])
    difference = max(replay.difference(y, replay.stock, replay.tolerance) for y in graph.outputs)
    fill = float(sum(g.real.sum() for g in groups) / sum(g.real.size for g in groups))
    if not (difference and replay.findings):
        return Report(True, fill, [], layers=layers)
    findings = list(replay.findings.values()) if has_layers else []
    return Report(False, fill, findings, difference, _cure(options, layers), layers)


def _cure(options: dict[str, Any], layers: list[Entry]) -> str:
    if layers:
        caveats = [f"{entry.layer}: {entry._caveat.cure}" for entry in layers if entry._caveat]
        return " ".join(caveats) or "Convert the whole model, and with `exact=True`."
    shown = "".join(
        f", {option}={setting!r}" if isinstance(setting, (str, dict, int, float)) else ", value=..."
        for option, setting in options.items()
        if setting is not None
    )
    return f"model = keras_seqops.unpad(model{shown})"
