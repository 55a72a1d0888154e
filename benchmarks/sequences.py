"""Times each sequence op beside the memory limit and the best that a user could write."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras

from benchmarks import measure
from benchmarks.measure import framework
from benchmarks.workloads import OURS, Workload
from keras_seqops import kernels

COLUMNS = ("kernel", "portable", "stock", "portable compiled", "stock compiled")


@dataclasses.dataclass
class Row:
    op: str
    shape: str
    dtype: str
    with_gradient: bool
    seconds: dict[str, float]  # by column, by "column: form", and "limit"
    best_forms: dict[str, str]
    peak_bytes: dict[str, int]


def prepared(
    workload: Workload, form: Callable[..., Any], compiled: bool, with_gradient: bool
) -> Callable[[], Any]:
    x, cotangent, indices = workload.tensors
    sizes, cotangent = workload.sizes, cotangent if with_gradient else None
    return framework.prepare(lambda x, i: form(x, i, sizes), compiled, x, cotangent, indices)


def contenders(op: str, compilers: bool) -> Iterator[tuple[str, str, Callable[..., Any], bool]]:
    """The name of each form, its kernel mode, the form, and whether it is compiled."""
    ours, stock = OURS[op], framework.STOCK[op]
    if framework.PLAIN:
        yield "kernel", "always", ours, False
        yield "portable", "off", ours, False
        for name, form in stock.items():
            yield f"stock: {name}", "off", form, False
    if compilers or not framework.PLAIN:
        yield "portable compiled", "off", ours, True
        for name, form in stock.items():
            if name not in framework.NOT_COMPILABLE:
                yield f"stock compiled: {name}", "off", form, True


def checked_calls(
    workload: Workload, with_gradient: bool, compilers: bool
) -> dict[str, Callable[[], Any]]:
    """The forms that give the right result. It is an error if one of ours does not."""
    calls = {}
    for name, mode, form, compiled in contenders(workload.op, compilers):
        call = in_mode(mode, prepared(workload, form, compiled, with_gradient))
        results = [keras.ops.convert_to_numpy(result) for result in call()]
        if workload.is_right(results):
            calls[name] = call
        elif name.startswith("stock"):
            print(f"Not timed, because its result is wrong: {name} on {workload}")
        else:
            raise AssertionError(f"Wrong result: {name} on {workload}")
    return calls


def compare(workload: Workload, shape_name: str, with_gradient: bool, compilers: bool) -> Row:
    calls = checked_calls(workload, with_gradient, compilers)
    # A negation, because no framework can be kept from skipping a copy. It moves as much.
    elements = max(workload.bytes_moved(with_gradient) // 8, 1)
    block = keras.ops.ones((elements,), "float32")
    calls["limit"] = framework.prepare(lambda x: -x, not framework.PLAIN, block, None)
    seconds, best = measure.seconds(calls), {}
    for column in COLUMNS:
        if forms := [name for name in calls if name.split(":")[0] == column]:
            best[column] = min(forms, key=seconds.__getitem__)
            seconds[column] = seconds[best[column]]
    peaks = {column: measure.peak_bytes(calls[name]) for column, name in best.items()}
    forms = {column: name.partition(": ")[2] for column, name in best.items()}
    return Row(workload.op, shape_name, workload.dtype, with_gradient, seconds, forms, peaks)


def in_mode(mode: str, call: Callable[[], Any]) -> Callable[[], Any]:
    def wrapped() -> Any:
        with kernels.use(mode):
            return call()

    return wrapped
