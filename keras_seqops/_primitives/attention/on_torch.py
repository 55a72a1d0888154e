"""Where torch departs from `by_sequence`: it has a fused kernel, and its compiler cannot loop."""

from typing import Any

import torch

from keras_seqops._backends.torch.tracing import runs_eagerly
from keras_seqops._layout import Tensor, packed
from keras_seqops._primitives.attention import by_sequence
from keras_seqops._primitives.attention.plan import Options, Plan

# Beyond this many steps, the keys of a head outgrow the cache, and only torch's kernel tiles them.
_LONG = 1024


def beats_our_kernel(plan: Plan, key: Tensor, value: Tensor) -> bool:
    if not (runs_eagerly([key]) and key.is_cpu and plan.keys.capacity > _LONG):
        return False
    return _can_fuse(plan.options, key, value) and bool((plan.keys.tensor.diff() > _LONG).any())


def _can_fuse(options: Options, key: Tensor, value: Tensor) -> bool:
    """Otherwise the fused kernel would make a table of all weights."""
    return not options.dropout and options.window is None and key.shape[2] == value.shape[2]


def attend_by_sequence(plan: Plan, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    options = plan.options
    if torch.compiler.is_compiling():
        indices = plan.queries.tensor, plan.keys.tensor, plan.query_noise, plan.key_noise
        return _forward(query * options.scale, key, value, *indices, *options[1:]) * options.gain
    if not _can_fuse(options, key, value):
        return by_sequence.attend(plan, query, key, value)
    ours, theirs = plan.queries.tensor.tolist(), plan.keys.tensor.tolist()
    results = [query.new_zeros((1, ours[0], *value.shape[1:]))]
    for q, k, v in zip(
        _split(query, ours), _split(key, theirs), _split(value, theirs), strict=True
    ):
        if q.shape[2] and k.shape[2]:
            y = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=options.causal, scale=options.scale
            )
        else:
            y = q @ k.mT @ v  # zeros that still have a gradient
        results.append(y.transpose(1, 2))
    results.append(query.new_zeros((1, len(query) - ours[-1], *value.shape[1:])))
    return torch.cat(results, 1).squeeze(0)


def _split(x: Tensor, offsets: list[int]) -> list[Tensor]:
    """Unlike a slice for each sequence, this has one gradient for all."""
    sizes = [b - a for a, b in zip([0, *offsets], [*offsets, len(x)], strict=True)]
    return [part.transpose(1, 2) for part in x[None].split(sizes, 1)[1:-1]]


_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor ours, Tensor theirs, Tensor? query_noise, "
    "Tensor? key_noise, bool causal, int? window, float dropout"
)


def _plan(query: Tensor, key: Tensor, ours: Tensor, theirs: Tensor, *others: Any) -> Plan:
    query_noise, key_noise, *options = others
    sides = packed(len(ours) - 1, len(query), ours), packed(len(theirs) - 1, len(key), theirs)
    return Plan(*sides, Options(1, *options), query_noise, key_noise)


@torch.library.custom_op(
    "keras_seqops::attend", mutates_args=[], schema=f"({_ARGUMENTS}) -> Tensor"
)
def _forward(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    return by_sequence.forward(_plan(query, key, *others), query, key, value)[0].contiguous()


@torch.library.custom_op(
    "keras_seqops::attend_back", mutates_args=[], schema=f"(Tensor dy, {_ARGUMENTS}) -> Tensor[]"
)
def _backward(dy: Tensor, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> list[Tensor]:
    parts = by_sequence.backward(_plan(query, key, *others), dy, query, key, value)
    return [part.contiguous() for part in parts]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.options = inputs[7:]


_forward.register_fake(
    lambda query, key, value, *_: query.new_empty((*query.shape[:2], value.shape[2]))
)
_backward.register_fake(lambda dy, *inputs: [x.new_empty(x.shape) for x in inputs[:3]])
_forward.register_autograd(
    lambda ctx, dy: (*_backward(dy, *ctx.saved_tensors, *ctx.options), *[None] * 7),
    setup_context=_keep,
)
