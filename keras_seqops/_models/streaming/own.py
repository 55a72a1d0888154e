"""Our own layers and ops, where they are causal."""

from typing import Any

from keras_seqops._backends import arrays
from keras_seqops._models.graph.calls import Call
from keras_seqops._models.program.steps import Slot, Times
from keras_seqops._models.rules import own
from keras_seqops._models.rules.windows import Window
from keras_seqops._models.streaming import attention, running, windows
from keras_seqops._models.streaming.chunked import StreamPlanner, form_of
from keras_seqops._primitives.attention.plan import Options


@form_of(own.on_pair)
def _on_pair(plan: StreamPlanner, call: Call, given: own.Given, times: Times) -> Any:
    operation, x = call.operation, given.x
    kind = getattr(operation, "function", type(operation).__name__).replace("_", "").lower()

    def option(name: str, default: Any) -> Any:
        return call.kwargs.get(name, getattr(operation, name, default))

    if kind == "sequenceshift":
        steps = option("steps", 1)
        window = Window(abs(steps) + 1, 1, max(steps, 0), max(-steps, 0))
        taken = slice(window.after, -window.before or None)
        return windows.sliding(
            plan, x, call.outputs, window, lambda x: x[:, taken], option("value", 0)
        )
    if kind in ("sequencefirst", "sequencelast"):
        result = running.picked(plan, x, 0 if kind == "sequencefirst" else -1, call.name)
    elif kind == "sequencepool" and not given.extras:
        result = running.pooled(plan, x, option("mode", "mean"))
    else:
        return own.on_pair.__wrapped__(plan, call, given, times)  # type: ignore[attr-defined]
    return plan.each_step(lambda _, x: arrays.squeeze(x, 1), result, like=call.outputs)


@form_of(own.attended)
def _attended(plan: StreamPlanner, call: Call, sides: list[Slot], options: dict[str, Any]) -> Any:
    if any(x.rank != 4 for x in sides):
        plan.refuse("takes tensors that are not (batch, time, heads, features)")
    scale = options.get("scale", (sides[0].shape[-1] or 1) ** -0.5)
    if options.get("dropout"):
        plan.refuse("has dropout")
    chosen = Options(scale, bool(options.get("causal")), options.get("window"))
    return attention.attended(plan, sides, None, chosen, call.outputs)
