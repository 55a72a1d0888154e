"""Two bidirectional LSTM layers after `unpad`, beside `torch.nn.LSTM` on packed sequences."""

from typing import Any

import keras
import torch

from benchmarks import measure, models
from benchmarks.cases import CASES, SMALL_VOCABULARY
from examples import plaid
from keras_seqops import unpad


class Classifier(torch.nn.Module):
    def __init__(self, units: int = 256) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(SMALL_VOCABULARY, units)
        self.recur = torch.nn.LSTM(units, units, 2, batch_first=True, bidirectional=True)
        self.classify = torch.nn.Linear(2 * units, plaid.CLASSES)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        lengths = (ids != 0).sum(1).cpu()
        packed = torch.nn.utils.rnn.pack_padded_sequence(ids, lengths, True, enforce_sorted=False)
        _, (last, _) = self.recur(packed._replace(data=self.embed(packed.data)))
        return self.classify(torch.cat([last[-2], last[-1]], 1))


def table() -> str:
    case = CASES["bilstm"]()
    x, y = case.arguments(models.passes(case)["unpad"][0][0])
    ids, labels = keras.ops.convert_to_tensor(x), keras.ops.convert_to_tensor(y).long()
    ours, theirs = unpad(case.build(True)), Classifier().to(ids.device)
    ours.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    optimizer = torch.optim.Adam(theirs.parameters())

    def train() -> Any:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(theirs(ids), labels).backward()
        return optimizer.step()

    steps = {
        "predict": (lambda: ours.predict_on_batch(x), torch.no_grad()(lambda: theirs(ids).cpu())),
        "train": (lambda: ours.train_on_batch(x, y), train),
    }
    lines = []
    for step, calls in steps.items():
        runs = [measure.seconds(dict(enumerate(calls))) for _ in range(models.RUNS)]
        lines.append([step, models.spread([run[0] / run[1] for run in runs])])
    return measure.table(["step", "unpad / packed `nn.LSTM`"], lines)
