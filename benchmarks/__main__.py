"""`python -m benchmarks`: writes tables and a plot for the active backend and device."""

import argparse
import dataclasses
import importlib.util
import itertools
import json
from pathlib import Path

import keras

from benchmarks import (
    attention,
    cases,
    families,
    first_step,
    fixed_cost,
    generation,
    indexing,
    loops,
    measure,
    models,
    report,
    scaling,
    sequences,
    streaming,
    training,
)
from benchmarks.workloads import CPU_SHAPES, GPU_SHAPES, OURS, Workload

OTHER_PARTS = {
    "attention": attention,
    "calls": fixed_cost,
    "first step": first_step,
    "generation": generation,
    "indexing": indexing,
    "loops": loops,
    "scaling": scaling,
    "streaming": streaming,
    "training": training,
}


def compare_models(arguments: argparse.Namespace, stem: Path) -> str:
    rows = []
    for row in models.rows(arguments.models, arguments.batch):
        rows.append(row)
        print(models.table([row]).splitlines()[-1], flush=True)
    stem.with_suffix(".models.json").write_text(
        json.dumps([dataclasses.asdict(row) for row in rows])
    )
    report.plot_models(stem.parent)
    (stem.parent / "models.md").write_text(report.table_of_models(stem.parent) + "\n")
    conversion = f"Converting an encoder of 12 blocks takes {models.conversion_seconds():.1f} s."
    print(conversion)
    return f"{models.table(rows)}\n\n{conversion}"


def compare_sequences(arguments: argparse.Namespace, stem: Path) -> str:
    shapes, rows = GPU_SHAPES if measure.framework.GPU else CPU_SHAPES, []
    for dtype, shape, op in itertools.product(arguments.dtypes, arguments.shapes, arguments.ops):
        workload = Workload(op, shapes[shape], dtype, skewed=shape == "skewed")
        for with_gradient in False, True:
            rows.append(sequences.compare(workload, shape, with_gradient, arguments.compilers))
            print(*report.line(rows[-1]).values(), sep=" | ", flush=True)
    stem.with_suffix(".json").write_text(json.dumps([dataclasses.asdict(row) for row in rows]))
    report.plot(rows, stem.with_suffix(".png"))
    sizes = ", ".join(f"{name} {shapes[name]}" for name in arguments.shapes)
    stem.with_suffix(".all.md").write_text(report.table(rows) + "\n")
    return f"Shapes: {sizes}.\n\n{report.summary(list(map(report.line, rows)))}"


def compare_on_gpu(arguments: argparse.Namespace) -> str:
    from benchmarks import cuda_kernels

    chosen = itertools.product(arguments.dtypes, arguments.shapes, arguments.ops)
    return cuda_kernels.table(
        (shape, Workload(op, GPU_SHAPES[shape], dtype, skewed=shape == "skewed"))
        for dtype, shape, op in chosen
        if op in cuda_kernels.OPS
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    has_graphs = keras.config.backend() == "torch" and bool(measure.framework.GPU)
    has_hub = importlib.util.find_spec("keras_hub") is not None
    for name, choices in {
        "parts": [
            "models",
            "sequences",
            *OTHER_PARTS,
            *["cuda"] * has_graphs,
            *["nn.LSTM"] * (keras.config.backend() == "torch"),
            *["families"] * has_hub,
        ],
        "models": [*cases.CASES, *(cases.WITH_HUB if has_hub else ())],
        "ops": list(OURS),
        "shapes": list(CPU_SHAPES),
        "dtypes": ["float32", "bfloat16"],
    }.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument(
        "--no-compilers", dest="compilers", action="store_false", help="skip XLA and torch.compile"
    )
    parser.add_argument("--batch", type=int, help="of the models, up to 256; a GPU needs many")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    stem = arguments.out / f"{keras.config.backend()}-{'gpu' if measure.framework.GPU else 'cpu'}"

    sections = [f"# {measure.setting()}"]
    for part in arguments.parts:
        if part == "models":
            table = compare_models(arguments, stem)
        elif part == "sequences":
            table = compare_sequences(arguments, stem)
        elif part == "families":
            table = families.table()
        elif part == "nn.LSTM":
            from benchmarks import packed_lstm

            print(table := packed_lstm.table())
        elif part == "cuda":
            table = compare_on_gpu(arguments)
        else:
            print(table := OTHER_PARTS[part].table(), flush=True)
        sections += [f"## {part[0].upper() + part[1:]}", table]
        stem.with_suffix(".md").write_text("\n\n".join(sections) + "\n")
    print(f"Wrote {stem}.md")


if __name__ == "__main__":
    main()
