"""Feeds sequences to a streaming model in random chunks, and compares with the stock model."""

import keras
import numpy as np

from keras_seqops import stream
from tests.frameworks import BACKEND, numpy, tensor
from tests.models.alone import flat

WIDTH = 5


def streamed(step, queues, rng, width=WIDTH, call=None, plain=()):
    """Each row works through its queue of sequences. Gives the outputs of each sequence.

    The padding is NaN or a token beyond any table. `plain` are inputs without steps.
    """
    call = call or (step.predict_on_batch if BACKEND == "jax" else step)
    state, like = step.initial_state(len(queues)), queues[0][0]
    done, places, pieces = [[] for _ in queues], [0] * len(queues), [[] for _ in queues]
    has_steps = [None in y.shape[1:] for y in keras.tree.flatten(step.output[0])]
    while any(len(own) < len(queue) for own, queue in zip(done, queues, strict=True)):
        x = np.full(
            (len(queues), width, *like.shape[1:]), np.nan if like.dtype.kind == "f" else 999
        )
        lengths, ends = np.zeros(len(queues), "int32"), np.zeros(len(queues), bool)
        for row, queue in enumerate(queues):
            for sequence in queue[len(done[row]) :][:1]:
                chunk = sequence[places[row] :][: rng.choice([0, 1, width, rng.integers(width)])]
                x[row, : len(chunk)], lengths[row] = chunk, len(chunk)
                places[row] += len(chunk)
                ends[row] = places[row] == len(sequence) and rng.random() < 0.7
        x = x.astype(like.dtype)
        y, counts, state = call([[x, *plain] if plain else x, lengths, ends, state])
        y, counts = flat(y), flat(counts)
        for row in range(len(queues)):
            for output, count, is_stepped in zip(y, counts, has_steps, strict=True):
                assert not output[row, count[row] :].any() if is_stepped else count[row] == 1
            pieces[row].append(
                [
                    a[row, : n[row]] if s else a[row]
                    for a, n, s in zip(y, counts, has_steps, strict=True)
                ]
            )
            if ends[row]:
                assert not any(numpy(part)[row].any() for part in state)
                parts = zip(zip(*pieces[row], strict=True), has_steps, strict=True)
                done[row].append([np.concatenate(p) if s else p[-1] for p, s in parts])
                places[row], pieces[row] = 0, []
    return done


def assert_streams(model, queues, seed=0, history=None, step=None, plain=(), **options):
    step = step or stream(model, history=history)
    found = streamed(step, queues, np.random.default_rng(seed), plain=plain, **options)
    for row, (queue, results) in enumerate(zip(queues, found, strict=True)):
        for x, outputs in zip(queue, results, strict=True):
            given = [x[None], *(part[row : row + 1] for part in plain)]
            given = given if plain else given[0]
            expected = model.predict_on_batch(given) if BACKEND == "jax" else model(tensor(given))
            for y, wanted in zip(outputs, flat(expected), strict=True):
                assert y.shape == wanted[0].shape
                np.testing.assert_allclose(y, wanted[0], rtol=1e-4, atol=1e-4, equal_nan=False)
