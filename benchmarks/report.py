"""The tables and the plots of the sequence ops, and of whole models on all backends."""

import collections
import json
import statistics
from pathlib import Path

from benchmarks import measure, models
from benchmarks.sequences import COLUMNS, Row

# Ours over theirs, in time.
RATIOS = {
    "kernel / limit": ("kernel", "limit"),
    "kernel / stock": ("kernel", "stock"),
    "kernel / portable": ("kernel", "portable"),
    "compiled: ours / stock": ("portable compiled", "stock compiled"),
}


def line(row: Row) -> dict[str, str]:
    cells = {
        "op": row.op + " + gradient" * row.with_gradient,
        "shape": row.shape,
        "dtype": row.dtype,
        "limit": f"{row.seconds['limit'] * 1e6:.0f}",
    }
    for column in filter(row.seconds.__contains__, COLUMNS):
        time, peak = row.seconds[column] * 1e6, row.peak_bytes[column] / 2**20
        cells[column] = f"{time:.0f} ({peak:.0f}) {row.best_forms[column]}".strip()
    for name, (ours, theirs) in RATIOS.items():
        if ours in row.seconds and theirs in row.seconds:
            ratio = row.seconds[ours] / row.seconds[theirs]
            loses = theirs != "limit" and ratio > (1.1 if "compiled" in name else 1)
            cells[name] = f"**{ratio:.2f}**" if loses else f"{ratio:.2f}"
    return cells


def table(rows: list[Row]) -> str:
    lines = [line(row) for row in rows]
    header = list(max(lines, key=len))
    legend = (
        "Microseconds per call, with peak MiB in brackets. Ratios are of times: lower is better, "
        "and bold marks a loss (compiled: by more than 10%)."
    )
    cells = [[cells.get(name, "") for name in header] for cells in lines]
    return f"{legend}\n\n{measure.table(header, cells)}"


def summary(lines: list[dict[str, str]]) -> str:
    """For each op, the median and the range of each ratio over its lines."""
    names = [name for name in RATIOS if name in max(lines, key=len)]
    by_op = collections.defaultdict(list)
    for cells in lines:
        by_op[cells["op"].removesuffix(" + gradient")].append(cells)
    found = [
        [op, *(models.spread([float(x[n].strip("*")) for x in own if x.get(n)]) for n in names)]
        for op, own in by_op.items()
    ]
    legend = (
        "Ratios of times: lower is better. Each is the median and the range over the shapes and "
        "dtypes, with and without the gradient."
    )
    return f"{legend}\n\n{measure.table(['op', *names], found)}"


def plot(rows: list[Row], path: Path) -> None:
    """Time over the limit, with gradient, for the first dtype: a panel for each shape."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.with_gradient and row.dtype == rows[0].dtype]
    shapes = list(dict.fromkeys(row.shape for row in rows))
    columns = [column for column in COLUMNS if column in rows[0].seconds]
    colours = dict(
        zip(COLUMNS, ("#d1495b", "#edae49", "#30638e", "#f4d9a8", "#9dbfd9"), strict=True)
    )
    across = min(len(shapes), 4)
    down = -(-len(shapes) // across)
    height = 0.4 * len(rows) / len(shapes) * down + 1.2
    figure = Figure((max(4.2 * across, 8), height), layout="constrained")
    panels = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).ravel()
    for panel, shape in zip(panels, shapes, strict=False):
        chosen = [row for row in rows if row.shape == shape]
        for i, column in enumerate(columns):
            places = [j + (i - len(columns) / 2 + 0.5) * 0.16 for j in range(len(chosen))]
            ratios = [row.seconds.get(column, 0) / row.seconds["limit"] for row in chosen]
            panel.barh(places, ratios, 0.16, color=colours[column], label=column)
        panel.set_yticks(range(len(chosen)), [row.op for row in chosen])
        panel.set(title=shape, xscale="log", ylim=(len(chosen) - 0.5, -0.5))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.axvline(1, color="black", linewidth=0.8)
    figure.supxlabel("time over that of a plain copy of the bytes that must move (lower is better)")
    figure.suptitle(f"Forward and gradient, {rows[0].dtype}: {measure.setting()}")
    panels[0].legend(fontsize="small")
    figure.savefig(path, dpi=80)


def table_of_models(folder: Path) -> str:
    """The main table of docs/performance.md, with columns for each backend that has been run."""
    header, lines = ["Model", "Step"], collections.defaultdict(dict)
    for path in sorted(folder.glob("*.models.json")):
        backend = path.name.partition(".")[0]
        header += [f"{backend}: {form}" for form in ("dense", "sorted")]
        for row in (models.Row(**row) for row in json.loads(path.read_text())):
            for name, form in zip(header[-2:], ("dense", "sorted"), strict=True):
                lines[row.model, row.step][name] = models.spread(row.ratios("unpad", form))
    cells = [[*key, *(own.get(name, "") for name in header[2:])] for key, own in lines.items()]
    return measure.table(header, cells)


def plot_models(folder: Path) -> None:
    """One picture for all backends that have been run: time over that of a dense batch."""
    from matplotlib.figure import Figure

    rows = [
        {**row, "backend": path.name.partition(".")[0]}
        for path in sorted(folder.glob("*.models.json"))
        for row in json.loads(path.read_text())
        if row["step"] == "train"
    ]
    names = list(dict.fromkeys(row["model"] for row in rows))
    figure = Figure(
        (1.5 + 3.4 * min(len(names), 4), 1 + 2.4 * -(-len(names) // 4)), layout="constrained"
    )
    panels = [
        figure.add_subplot(-(-len(names) // 4), min(len(names), 4), i + 1)
        for i in range(len(names))
    ]
    colours = {"padded": "#9dbfd9", "sorted": "#30638e", "unpad": "#d1495b"}
    backends = list(dict.fromkeys(row["backend"] for row in rows))
    for panel, name in zip(panels, names, strict=True):
        chosen = [row for row in rows if row["model"] == name]
        for i, (form, colour) in enumerate(colours.items()):
            places = [backends.index(row["backend"]) + (i - 1) * 0.27 for row in chosen]
            ratios = [
                statistics.median(run[form] / run["dense"] for run in row["runs"]) for row in chosen
            ]
            panel.bar_label(panel.barh(places, ratios, 0.27, color=colour, label=form), fmt="%.2f")
        panel.set_yticks(range(len(backends)), backends)
        panel.set(title=name, ylim=(len(backends) - 0.5, -0.5))
        panel.margins(x=0.15)
        panel.axvline(1, color="black", linewidth=0.8)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel("time of a training step over that of a dense batch (lower is better)")
    figure.savefig(folder / "models.png", dpi=80)
