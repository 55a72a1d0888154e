"""The gradient of each kernel, as further calls of the kernels, so that it has one too."""

from keras_seqops._backends import backend
from keras_seqops._layout import Tensor, single
from keras_seqops.kernels._plan import MOVE, POOL, SOFTMAX, SOFTMAX_GRADIENT, SPREAD, Kernel, Plan


def gradients(
    run: Kernel, plan: Plan, x: Tensor, other: Tensor, y: Tensor, cotangent: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and `other` in `y = run(plan, x, other)`. Only softmax needs values."""
    operation, source, target, mode, _, keep, winners = plan
    if operation == MOVE:
        return run(Plan(MOVE, target, source, keep=keep), cotangent), None
    if operation == POOL:
        return run(Plan(SPREAD, target, source, mode, winners=winners), cotangent), None
    if operation == SPREAD:
        if mode in ("max", "min"):
            dtype = backend.dtype(cotangent)
            won = backend.cast(run(plan, backend.full(backend.shape(winners), 1, dtype)), "bool")
            cotangent, mode = backend.where(won, cotangent, backend.constant(0, dtype)), "sum"
        return run(Plan(POOL, target, source, mode), cotangent), None
    if operation == SOFTMAX:
        return run(Plan(SOFTMAX_GRADIENT, source, target), y, cotangent), None

    # y = x * (other - total(x * other)), where x is a softmax.
    def total(z: Tensor) -> Tensor:
        sums = single(source.batch)
        return run(Plan(SPREAD, sums, source), run(Plan(POOL, source, sums), z))

    of_x = cotangent * (other - total(x * other)) - other * total(x * cotangent)
    return run(Plan(MOVE, source, source), of_x), run(plan, x, cotangent)
