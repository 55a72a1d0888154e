"""Whole models: `unpad` on shuffled batches, and the stock model on dense, sorted and padded ones.

Each figure is the mean over batches of the same sequences. A dense batch has as many real steps
as the mean shuffled one, in rows of equal length.
"""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from benchmarks import measure
from benchmarks.cases import CASES, WITH_HUB, Case, encoder
from keras_seqops import data, unpad

FORMS = ("unpad", "dense", "sorted", "padded")
RUNS = 3
_SHUFFLED = 3  # batches
_LONG_RUN = 2000  # batches


@dataclasses.dataclass
class Row:
    model: str
    step: str
    fill: float
    runs: list[dict[str, float]]  # the seconds for each batch
    peak_bytes: dict[str, int]
    compile_seconds: dict[str, float]  # the first pass, less a later one

    def ratios(self, form: str, over: str) -> list[float]:
        return [seconds[form] / seconds[over] for seconds in self.runs]


def passes(case: Case) -> dict[str, list[tuple[np.ndarray, int]]]:
    """A sample of each form's batches, with the number of real steps that each stands for."""
    sequences, batch = case.sequences, case.batch
    order = np.random.default_rng(0).permutation(len(sequences))[: _SHUFFLED * batch]
    shuffled = [[sequences[i] for i in chosen] for chosen in order.reshape(-1, batch)]
    by_length, steps = sorted(sequences, key=len), np.concatenate(sequences)
    # The middle batch of each quarter, which spares sorting its widest one.
    starts = [len(sequences) // batch * eighth // 8 * batch for eighth in (1, 3, 5, 7)]
    mean, limit = len(steps) / len(sequences), len(by_length[-1])
    dense = np.resize(steps, (batch, round(mean), *steps.shape[1:]))

    def padded(rows: list[np.ndarray], width: int, value: float = 0) -> tuple[np.ndarray, int]:
        x = data.pad([*rows, by_length[-1][:width]], value=value).values[:-1]
        return x, sum(map(len, rows))

    return {
        "unpad": [padded(rows, limit, case.options.get("value", 0)) for rows in shuffled],
        "dense": [(dense, batch * round(mean))] * 2,
        "sorted": [padded(by_length[i : i + batch], 1) for i in starts],
        "padded": [(padded(shuffled[0], limit)[0], round(batch * mean))],
    }


def settle(model: keras.Model, step: str, case: Case) -> None:
    """Under XLA the rows of a batch follow from those before it, so a long run is counted first."""
    getattr(model, f"make_{step}_function")()
    function, rng = getattr(model, f"{step}_function"), np.random.default_rng(1)
    value = case.options.get("value", 0)
    every = data.pad(case.sequences, value=value).values
    for _ in range(_LONG_RUN if model.jit_compile else 0):
        function.rows_for([case.arguments(every[rng.choice(len(every), case.batch, False)])])


def compare(case: Case) -> Iterator[Row]:
    batches, lengths = passes(case), list(map(len, case.sequences))
    # Each has a model of its own, or TensorFlow would give up static shapes for all of them.
    models = {form: case.build(form != "dense") for form in FORMS}
    models["unpad"] = unpad(models["unpad"], **case.options)
    for model in models.values():
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def one(step: str, form: str, x: np.ndarray) -> Callable[[], Any]:
        arguments = case.arguments(x)[: 1 if step == "predict" else None]
        return functools.partial(getattr(models[form], f"{step}_on_batch"), *arguments)

    def by_form(seconds: dict[Any, float]) -> dict[str, float]:
        return {form: sum(seconds[form, i] for i in range(len(batches[form]))) for form in FORMS}

    scale = {f: case.batch * np.mean(lengths) / sum(n for _, n in batches[f]) for f in FORMS}
    for step in "predict", "train":
        settle(models["unpad"], step, case)
        calls = {(f, i): one(step, f, x) for f in FORMS for i, (x, _) in enumerate(batches[f])}
        first = by_form({key: _timed(call) for key, call in calls.items()})
        turns = int(np.clip(0.3 / _timed(calls["dense", 0]), 2, 30))
        runs = [by_form(measure.seconds(calls, patience=0, turns=turns)) for _ in range(RUNS)]
        yield Row(
            case.name,
            step,
            float(np.mean(lengths) / max(lengths)),
            [{form: float(scale[form] * run[form]) for form in FORMS} for run in runs],
            {form: measure.peak_bytes(calls[form, len(batches[form]) - 1]) for form in FORMS},
            {form: max(first[form] - runs[-1][form], 0) for form in FORMS},
        )


def _timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def rows(names: list[str], batch: int | None) -> Iterator[Row]:
    for name in names:
        case = (CASES | WITH_HUB)[name]()
        if batch:
            case = dataclasses.replace(case, name=f"{case.name}, batch {batch}", batch=batch)
        yield from compare(case)


def spread(ratios: list[float]) -> str:
    if not ratios:
        return ""
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def table(found: list[Row]) -> str:
    header = ["model", "step", "fill", "unpad, ms", *(f"unpad / {form}" for form in FORMS[1:])]
    header += ["peak MiB", "compiling, s"]
    lines = [
        [
            row.model,
            row.step,
            f"{row.fill:.0%}",
            f"{statistics.median(run['unpad'] for run in row.runs) * 1e3:.0f}",
            *(spread(row.ratios("unpad", form)) for form in FORMS[1:]),
            ", ".join(f"{row.peak_bytes[form] / 2**20:.0f}" for form in FORMS),
            ", ".join(f"{row.compile_seconds[form]:.0f}" for form in FORMS),
        ]
        for row in found
    ]
    return measure.table(header, lines)


def conversion_seconds() -> float:
    model = encoder(128, blocks=12)
    return _timed(lambda: unpad(model))
