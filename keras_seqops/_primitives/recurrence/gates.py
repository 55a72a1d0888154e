"""One step of each stock cell, and its gradient. `csrc/cells.h` has the same for the kernel.

A step is made from the projected inputs, the products of the last output with the recurrent kernel,
and the previous state, which for an LSTM is its output and then its memory.
"""

from collections.abc import Callable
from typing import NamedTuple

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor


class Cell(NamedTuple):
    states: int
    forth: Callable[[Tensor, Tensor, Tensor], Tensor]
    # From the gradient of the new state and the same three, to the gradients of those.
    back: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
    gates_product: bool = False  # if not, the inputs and the products have one gradient


def _simple(inputs: Tensor, products: Tensor, _: Tensor) -> Tensor:
    return arrays.tanh(inputs + products)


def _simple_back(dh: Tensor, inputs: Tensor, products: Tensor, previous: Tensor) -> tuple:
    h = _simple(inputs, products, previous)
    gradient = dh * (1 - h * h)
    return gradient, gradient, dh * 0


def _gru_gates(inputs: Tensor, products: Tensor) -> tuple[Tensor, ...]:
    (x_keep, x_reset, x), (keep, reset, product) = (arrays.split(x, 3) for x in (inputs, products))
    keep, reset = arrays.sigmoid(x_keep + keep), arrays.sigmoid(x_reset + reset)
    return keep, reset, product, arrays.tanh(x + reset * product)


def _gru(inputs: Tensor, products: Tensor, previous: Tensor) -> Tensor:
    keep, _, _, fresh = _gru_gates(inputs, products)
    return keep * previous + (1 - keep) * fresh


def _gru_back(dh: Tensor, inputs: Tensor, products: Tensor, previous: Tensor) -> tuple:
    keep, reset, product, fresh = _gru_gates(inputs, products)
    taken = dh * (1 - keep)
    through = taken * (1 - fresh * fresh)
    gated = through * reset
    gates = [taken * (previous - fresh) * keep, gated * product * (1 - reset)]
    return *(arrays.concatenate([*gates, last], 1) for last in (through, gated)), dh * keep


def _lstm_gates(inputs: Tensor, products: Tensor, previous: Tensor) -> tuple[Tensor, ...]:
    take, keep, fresh, show = arrays.split(inputs + products, 4)
    take, keep, show = map(arrays.sigmoid, (take, keep, show))
    fresh = arrays.tanh(fresh)
    return take, keep, fresh, show, keep * arrays.split(previous, 2)[1], take * fresh


def _lstm(inputs: Tensor, products: Tensor, previous: Tensor) -> Tensor:
    *_, show, kept, taken = _lstm_gates(inputs, products, previous)
    memory = kept + taken
    return arrays.concatenate([show * arrays.tanh(memory), memory], 1)


def _lstm_back(gradient: Tensor, inputs: Tensor, products: Tensor, previous: Tensor) -> tuple:
    take, keep, fresh, show, kept, taken = _lstm_gates(inputs, products, previous)
    (dh, dc), shown = arrays.split(gradient, 2), arrays.tanh(kept + taken)
    dc = dc + dh * show * (1 - shown * shown)
    parts = [
        dc * taken * (1 - take),
        dc * kept * (1 - keep),
        dc * (take - taken * fresh),
        dh * shown * show * (1 - show),
    ]
    gates = arrays.concatenate(parts, 1)
    return gates, gates, arrays.concatenate([dh * 0, dc * keep], 1)


# By the number of gates.
CELLS = {
    1: Cell(1, _simple, _simple_back),
    3: Cell(1, _gru, _gru_back, gates_product=True),
    4: Cell(2, _lstm, _lstm_back),
}
