"""What the kernels change in a whole training step."""

import keras
import numpy as np

from benchmarks import cases, measure
from benchmarks.measure import framework
from benchmarks.sequences import in_mode
from examples import japanese_vowels, plaid
from keras_seqops import data, unpad


def table() -> str:
    if not framework.PLAIN:
        return "This backend uses no kernels."
    rng = np.random.default_rng(0)
    vowels = japanese_vowels.pad([rng.random((n, 12)) for n in rng.integers(7, 27, 32)], 29)
    series = data.pad(plaid.load()[0][::34], value=np.nan).values
    labels, lines = np.arange(cases.BATCH) % 9, []
    for name, build, x in [
        ("Japanese Vowels", japanese_vowels.build_model, vowels),
        ("FCN on PLAID", lambda: unpad(plaid.build_model(), value=np.nan), series),
    ]:
        calls = {}
        for mode in "auto", "off":
            model = build()
            model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
            calls[mode] = in_mode(mode, lambda m=model, x=x: m.train_on_batch(x, labels))
        seconds = measure.seconds(calls, patience=3)
        lines.append(
            [name, f"{seconds['auto'] * 1e3:.1f}", f"{seconds['off'] / seconds['auto']:.2f}"]
        )
    return measure.table(["model", "with kernels, ms", "without / with"], lines)
