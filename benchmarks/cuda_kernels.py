"""The CUDA kernels through torch: alone, against the memory limit, and eagerly, against stock.

A kernel's own time is that of a replayed CUDA graph, which has no Python in it. The data is drawn
on the GPU and checked against the stock form, since a NumPy loop over these sizes takes minutes.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from benchmarks import measure, on_torch
from benchmarks.sequences import in_mode
from benchmarks.workloads import OURS, Indices, Workload

OPS = ("mask", "last", "reverse", "slice", "pack", "unpack", "pool", "packed pool", "softmax")
HEADER = ["op", "shape", "dtype", "limit", "kernel", "eager", "stock"]
HEADER += ["kernel / limit", "stock / eager"]


def table(workloads: Iterable[tuple[str, Workload]]) -> str:
    lines = []
    for shape, workload in workloads:
        for with_gradient, seconds in _timings(workload):
            lines.append(
                [
                    workload.op + " + gradient" * with_gradient,
                    shape,
                    workload.dtype,
                    *(f"{seconds[column] * 1e6:.0f}" for column in HEADER[3:7]),
                    f"{seconds['kernel'] / seconds['limit']:.2f}",
                    f"{seconds['stock'] / seconds['eager']:.2f}",
                ]
            )
            print(*lines[-1], sep=" | ", flush=True)
    return f"Microseconds per call.\n\n{measure.table(HEADER, lines)}"


def _timings(workload: Workload) -> Iterator[tuple[bool, dict[str, float]]]:
    torch.manual_seed(0)
    x, cotangent = (
        torch.rand(shape, device="cuda", dtype=getattr(torch, workload.dtype))
        for shape in (workload.input_shape, workload.output_shape)
    )
    indices = Indices(*(torch.from_numpy(index).cuda() for index in workload.indices))

    def prepared(form: Callable[..., Any], x: Any, cotangent: Any) -> Callable[[], Any]:
        return on_torch.prepare(lambda x: form(x, indices, workload.sizes), False, x, cotangent)

    stock = on_torch.STOCK[workload.op]
    expected = prepared(next(iter(stock.values())), x.float(), cotangent.float())()
    for with_gradient in False, True:
        given = x, cotangent if with_gradient else None
        ours = in_mode("always", prepared(OURS[workload.op], *given))
        for got, want in zip(ours(), expected, strict=False):
            if not (got - want).abs().max() <= workload.tolerance * want.abs().max():
                raise AssertionError(f"Wrong result on {workload}")
        block = torch.rand(max(workload.bytes_moved(with_gradient) // 8, 1), device="cuda")
        calls = {name: prepared(form, *given) for name, form in stock.items()}
        calls |= {"eager": ours, "kernel": _replayed(ours), "limit": _replayed(block.neg)}
        seconds = measure.seconds(calls, patience=0.02)
        yield with_gradient, {**seconds, "stock": min(seconds[name] for name in stock)}


def _replayed(call: Callable[[], Any]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay
