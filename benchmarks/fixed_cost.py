"""The time of a call on so little data that only its fixed cost is left."""

from benchmarks import measure, sequences
from benchmarks.workloads import OURS, Workload

SHAPE = (64, 8, 2)


def table() -> str:
    rows = []
    for op in OURS:
        cells = [op]
        for with_gradient in False, True:
            calls = sequences.checked_calls(Workload(op, SHAPE, "float32"), with_gradient, False)
            seconds = measure.seconds(calls)
            ours = seconds.get("kernel") or seconds["portable compiled"]
            stock = min(time for name, time in seconds.items() if name.startswith("stock"))
            cells += [f"{ours * 1e6:.0f}", f"{stock * 1e6:.0f}"]
        rows.append(cells)
    header = [f"{SHAPE}, µs", "ours", "stock", "ours + gradient", "stock + gradient"]
    return measure.table(header, rows)
