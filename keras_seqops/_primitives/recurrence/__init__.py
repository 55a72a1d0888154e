"""A stock recurrent cell over packed rows, whose inputs are projected already.

Only the product with the last output has to wait for the step before. So the gradient computes all
gates again from one product over the rows, and gets that of the kernel from another.
"""

from typing import Any, NamedTuple

from keras_seqops._backends import arrays
from keras_seqops._backends.base.autodiff import Gradient, Keeps
from keras_seqops._backends.base.loops import Tensors
from keras_seqops._layout import Layout, Size, Tensor
from keras_seqops._primitives import lanes
from keras_seqops._primitives.dispatch import Primitive, all_results, apply
from keras_seqops._primitives.recurrence.gates import CELLS
from keras_seqops._primitives.rows import PackedRows
from keras_seqops.kernels._call import CpuCall


class Plan(NamedTuple):
    layout: Layout  # packed, from row 0
    longest: Size
    gates: int
    units: int


def recur(
    inputs: Tensor, kernel: Tensor, bias: Tensor, start: Tensor, layout: Layout, longest: Size
) -> Tensor:
    """The state after each row. `bias` has a row for the inputs, and one for the products."""
    units, columns = map(int, kernel.shape)
    plan = Plan(layout, longest, columns // units, units)
    return apply(RECURRENCE, plan, inputs, kernel, bias, start)


def _forward(plan: Plan, inputs: Tensor, kernel: Tensor, bias: Tensor, start: Tensor) -> Tensors:
    cell, product_bias = CELLS[plan.gates], bias[1]

    def turn(given: Tensors, states: Tensors) -> tuple[Tensors, Tensors]:
        products = arrays.matmul(states[0][:, : plan.units], kernel) + product_bias
        state = cell.forth(given[0], products, states[0])
        return [state], [state]

    dtypes = [arrays.dtype(inputs)]
    return lanes.scan(turn, [inputs + bias[0]], [start], plan.layout, plan.longest, dtypes)[0]


def _backward(
    plan: Plan, inputs: Tensor, kernel: Tensor, bias: Tensor, *others: Tensor
) -> list[Tensor]:
    """The gradients of the start, the inputs, and the products if theirs is another."""
    cell, (products, previous, dy) = CELLS[plan.gates], others
    turned, dtype = arrays.transpose(kernel, (1, 0)), arrays.dtype(dy)

    def turn(given: Tensors, states: Tensors) -> tuple[Tensors, Tensors]:
        d_inputs, d_products, d_state = cell.back(given[0] + states[0], *given[1:])
        dh, *memory = arrays.split(d_state, cell.states)
        state = arrays.concatenate([dh + arrays.matmul(d_products, turned), *memory], 1)
        return [d_inputs, d_products][: 1 + cell.gates_product], [state]

    given = [dy, inputs + bias[0], products + bias[1], previous]
    zeros = arrays.full((plan.layout.batch, cell.states * plan.units), 0, dtype)
    dtypes = [dtype] * (1 + cell.gates_product)
    found, (d_start,) = lanes.scan(turn, given, [zeros], plan.layout, plan.longest, dtypes, True)
    return [d_start, found[0], found[1] if cell.gates_product else found[0][:0]]


def _pull_back(
    plan: Plan, dy: Tensor, inputs: Tensor, kernel: Tensor, bias: Tensor, *others: Tensor
) -> Tensors:
    previous = _previous(plan.layout, *others)
    outputs = previous[:, : plan.units]
    d_start, d_inputs, d_products = all_results(
        RECURRENCE_GRADIENT,
        plan,
        inputs,
        kernel,
        bias,
        arrays.matmul(outputs, kernel),
        previous,
        dy,
    )
    d_bias = [arrays.sum(d_inputs, 0)] * 2
    if CELLS[plan.gates].gates_product:
        d_bias[1] = arrays.sum(d_products, 0)
    else:
        d_products = d_inputs
    d_kernel = arrays.matmul(outputs, d_products, turn_a=True)
    return [d_inputs, d_kernel, arrays.stack(d_bias), d_start]


def _previous(layout: Layout, start: Tensor, states: Tensor) -> Tensor:
    """The state before each row, and 0 for a spare one."""
    rows = PackedRows(layout)
    first = arrays.as_index(layout.capacity) + rows.sequence()
    before = arrays.where(rows.step() > 0, rows.position - 1, first)
    table = arrays.concatenate([states, arrays.at_least_one(start, 0)], 0)
    return arrays.take(table, arrays.where(rows.valid, before, rows.position))


def _fields(plan: Plan, names: str, operands: Tensors) -> dict[str, Any]:
    sizes = {"batch": plan.layout.batch, "units": plan.units, "gates": plan.gates}
    return {**sizes, "layout": plan.layout, **dict(zip(names.split(), operands, strict=True))}


def _call(plan: Plan, *operands: Tensor) -> CpuCall:
    fields = _fields(plan, "inputs kernel bias start", operands)
    return CpuCall("Recurrence", fields, {"states": (operands[0].shape[0], operands[3].shape[1])})


def _gradient_call(plan: Plan, *operands: Tensor) -> CpuCall:
    cell, (rows, columns) = CELLS[plan.gates], operands[0].shape
    shapes = {
        "start_gradient": (plan.layout.batch, cell.states * plan.units),
        "inputs_gradient": (rows, columns),
        "products_gradient": (rows if cell.gates_product else 0, columns),
    }
    fields = _fields(plan, "inputs kernel bias products previous cotangent", operands)
    return CpuCall("RecurrenceGradient", fields, shapes)


RECURRENCE = Primitive(
    _forward,
    Gradient(_pull_back, Keeps.EVERYTHING, loops=True, has_forward_mode=True),
    _call,
    kernel_dtypes=["float32"],
    call_type=CpuCall,
)
RECURRENCE_GRADIENT = Primitive(
    _backward, None, _gradient_call, kernel_dtypes=["float32"], call_type=CpuCall
)
