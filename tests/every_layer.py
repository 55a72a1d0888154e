"""One model that holds every layer, with the results that the reference gives for it.

`python -m tests.every_layer PATH` writes PATH.keras and PATH.npz; see data/README.md.
"""

import sys

import keras
import numpy as np

from keras_seqops import layers, ops, unpad
from tests import reference

GRID, ROWS, WIDTH = (5, 7), 40, 9
# Layers that compute a Keras mask, and how many steps it has.
NEW_MASKS = {
    **dict.fromkeys(["SequenceReverse", "SequenceAlign", "SequenceExpand", "Unpack"], lambda n: n),
    "SequenceSlice": lambda n: n // 2,
    "SequenceConcat": lambda n: 2 * n,
}


def make_inputs(batch, time):
    rng = np.random.default_rng(batch)
    lengths = rng.integers(1, time + 1, batch).astype("int32")
    lengths[:3] = [time, 0, 0]
    return {
        "cells": rng.integers(0, GRID, (batch, time, 2)).astype("int32"),
        "lengths": lengths,
        "mask": rng.permuted(np.arange(time) < lengths[:, None], axis=1),
        "x": rng.normal(size=(batch, time, 3)).astype("float32"),
    }


def apply_layers(cells, lengths, mask, x, sized):
    rows, width = (ROWS, WIDTH) if sized else (None, None)
    masked = layers.SequenceMask(-2.5)([x, mask])
    pair = layers.Pack(rows)([x, lengths])
    packed = list(pair)
    half, last = lengths // 2, layers.SequenceLast()([x, lengths])
    flat = layers.Ravel(GRID)(cells)
    matrices = layers.Diag(1, "embed")(x)
    outputs = {
        "SequenceMask": masked,
        "SequenceLengths": layers.SequenceLengths()(masked),
        "SequenceFirst": layers.SequenceFirst()(masked),
        "SequenceFirst_packed": layers.SequenceFirst(packed=True)(packed),
        "SequenceLast": last,
        "SequenceLast_packed": layers.SequenceLast(packed=True)(packed),
        "SequenceReverse": layers.SequenceReverse()([x, lengths]),
        "SequenceReverse_masked": layers.SequenceReverse()(masked),
        "SequenceReverse_packed": layers.SequenceReverse(packed=True)(packed),
        "SequenceAlign": layers.SequenceAlign("pre")(masked),
        "SequencePool": layers.SequencePool()([x, lengths]),
        "SequencePool_masked": layers.SequencePool("max")(masked),
        "SequencePool_packed": layers.SequencePool("sqrt", packed=True)(packed),
        "SequencePool_packed_min": layers.SequencePool("min", packed=True)(packed),
        "SequenceSoftmax": layers.SequenceSoftmax()(masked),
        "SequenceSoftmax_packed": layers.SequenceSoftmax(packed=True)(packed),
        "SequenceSlice": layers.SequenceSlice()([masked, half, half]).values,
        "SequenceSlice_packed": layers.SequenceSlice(rows, packed=True)([*packed, half, half])[0],
        "SequenceConcat": layers.SequenceConcat()([[x, lengths], masked]).values,
        "SequenceConcat_packed": layers.SequenceConcat(rows, packed=True)([packed, packed]).values,
        "SequenceExpand": layers.SequenceExpand(width)([last, lengths]),
        "SequenceExpand_packed": layers.SequenceExpand(rows, packed=True)([last, packed[1]]),
        "Pack": packed[0],
        "Pack_offsets": packed[1],
        "Unpack": layers.Unpack(width, 1.5)(packed).values,
        "SequenceShift": layers.SequenceShift(-1, 2.5)([x, lengths]),
        "SequenceShift_masked": layers.SequenceShift()(masked),
        "SequenceShift_packed": layers.SequenceShift(2)(pair),
        "SequenceTruncate": layers.SequenceTruncate(2, "last")(masked),
        "SequenceTruncate_packed": layers.SequenceTruncate(2, size=rows)(pair).values,
        "SequenceAlign_value": layers.SequenceAlign(value=3)(masked),
        "SequencePool_std": layers.SequencePool("std")(pair),
        "SequencePool_logsumexp": layers.SequencePool("logsumexp")([x, lengths]),
        "SequencePool_weights": layers.SequencePool()(masked, weights=cells[..., 0]),
        "SequencePool_axis": layers.SequencePool("sum", axis=-1)(masked),
        "SequenceSoftmax_log": layers.SequenceSoftmax(log=True)([x, lengths]),
        "Unpack_places": layers.Unpack()(pair, mask=mask)[0],
        "PerSequence": layers.PerSequence(keras.layers.MaxPooling1D(2, 1, "same"))(masked),
        "PerSequence_packed": layers.PerSequence(keras.layers.Cropping1D((1, 0)), rows)(pair)[0],
        "Diag": matrices,
        "Diag_extract": layers.Diag(1)(matrices),
        "Ravel": flat,
        "Unravel": layers.Unravel(GRID)(flat),
    }
    return {**outputs, **{f"{n}_mask": layers.SequenceLengths()(outputs[n]) for n in NEW_MASKS}}


def expected_outputs(cells, lengths, mask, x, sized):
    rows, width = (ROWS, WIDTH) if sized else (None, None)
    values, offsets = reference.pack(x, rows, lengths=lengths)
    half, last = lengths // 2, reference.sequence_last(x, lengths=lengths)
    masked = reference.sequence_mask(x, -2.5, mask=mask)
    at_end, in_places = np.arange(x.shape[1]) < lengths[:, None], np.zeros_like(x)
    in_places[mask] = x[at_end]
    following = reference.sequence_shift(x, -1, -np.inf, mask=mask)
    return {
        "SequenceMask": masked,
        "SequenceLengths": lengths,
        "SequenceFirst": reference.sequence_first(x, mask=mask),
        "SequenceFirst_packed": reference.sequence_first(x, lengths=lengths),
        "SequenceLast": last,
        "SequenceLast_packed": last,
        "SequenceReverse": reference.sequence_reverse(x, lengths=lengths),
        "SequenceReverse_masked": reference.sequence_reverse(masked, mask=mask),
        "SequenceReverse_packed": reference.sequence_reverse(values, offsets=offsets),
        "SequenceAlign": reference.sequence_align(x, "pre", mask=mask)[0],
        "SequencePool": reference.sequence_pool(x, lengths=lengths),
        "SequencePool_masked": reference.sequence_pool(x, "max", mask=mask),
        "SequencePool_packed": reference.sequence_pool(x, "sqrt", lengths=lengths),
        "SequencePool_packed_min": reference.sequence_pool(x, "min", lengths=lengths),
        "SequenceSoftmax": reference.sequence_softmax(x, mask=mask),
        "SequenceSoftmax_packed": reference.sequence_softmax(values, offsets=offsets),
        "SequenceSlice": reference.sequence_slice(x, half, half, mask=mask)[0],
        "SequenceSlice_packed": reference.sequence_slice(values, half, half, rows, offsets=offsets)[
            0
        ],
        "SequenceConcat": reference.sequence_concat([x, x], mask=[at_end, mask])[0],
        "SequenceConcat_packed": reference.sequence_concat(
            [values] * 2, rows, offsets=[offsets] * 2
        )[0],
        "SequenceExpand": reference.sequence_expand(last, width, lengths=lengths),
        "SequenceExpand_packed": reference.sequence_expand(last, rows, offsets=offsets),
        "Pack": values,
        "Pack_offsets": offsets,
        "Unpack": reference.unpack(values, offsets, width, 1.5)[0],
        "SequenceShift": reference.sequence_shift(x, -1, 2.5, lengths=lengths),
        "SequenceShift_masked": reference.sequence_shift(x, mask=mask),
        "SequenceShift_packed": reference.sequence_shift(values, 2, offsets=offsets),
        "SequenceTruncate": reference.sequence_truncate(x, 2, "last", mask=mask)[0],
        "SequenceTruncate_packed": reference.sequence_truncate(
            values, 2, size=rows, offsets=offsets
        )[0],
        "SequenceAlign_value": reference.sequence_align(x, value=3, mask=mask)[0],
        "SequencePool_std": reference.sequence_pool(x, "std", lengths=lengths),
        "SequencePool_logsumexp": reference.sequence_pool(x, "logsumexp", lengths=lengths),
        "SequencePool_weights": reference.sequence_pool(x, weights=cells[..., 0], mask=mask),
        "SequencePool_axis": reference.sequence_mask(x, mask=mask).sum(2),
        "SequenceSoftmax_log": reference.sequence_softmax(x, True, lengths=lengths),
        "Unpack_places": in_places,
        "PerSequence": reference.sequence_mask(np.maximum(masked, following), mask=mask),
        "PerSequence_packed": reference.sequence_slice(
            values, np.minimum(lengths, 1), np.maximum(lengths - 1, 0), rows, offsets=offsets
        )[0],
        "Diag": np.apply_along_axis(np.diag, -1, x, 1),
        "Diag_extract": x,
        "Ravel": np.ravel_multi_index(tuple(np.moveaxis(cells, -1, 0)), GRID).astype("int32"),
        "Unravel": cells,
        **{f"{name}_mask": count(lengths) for name, count in NEW_MASKS.items()},
    }


def apply_ops(cells, lengths, mask, x):
    values, offsets = ops.pack(x, lengths, size=ROWS)
    matrices = ops.diag_embed(x, k=-1)
    results = {
        "sequence_mask": ops.sequence_mask(x, lengths, value=-np.inf),
        "sequence_first": ops.sequence_first(x, mask=mask),
        "sequence_last": ops.sequence_last(values, offsets=offsets),
        "sequence_reverse": ops.sequence_reverse(x, lengths, axis=1),
        "sequence_pool": ops.sequence_pool(x, lengths, mode="sum"),
        "sequence_softmax": ops.sequence_softmax(x, lengths),
        "sequence_slice": ops.sequence_slice(x, start=1, count=2, size=2).values,
        "sequence_concat": ops.sequence_concat([x, x], [lengths, None]).values,
        "sequence_expand": ops.sequence_expand(lengths, mask=mask),
        "sequence_align": ops.sequence_align(x, mask=mask, padding="pre")[1],
        "sequence_shift": ops.sequence_shift(ops.Padded(x, lengths), steps=2, value=1),
        "sequence_truncate": ops.sequence_truncate(x, lengths, limit=2, keep="last").values,
        "sequence_pool_weights": ops.sequence_pool(x, lengths, mode="var", weights=cells[..., 0]),
        "pack_runs": ops.pack_runs(x, cells[..., 0], size=ROWS, count=ROWS).offsets,
        "position_ids_mask": ops.position_ids(mask=mask),
        "position_ids_pair": ops.position_ids(ops.Packed(values, offsets)),
        "sequence_attention": ops.sequence_attention(*[matrices] * 3, lengths, window=2),
        "pack": values,
        "unpack": ops.unpack(values, offsets, size=WIDTH, value=7).values,
        "lengths_to_mask": ops.lengths_to_mask(lengths, WIDTH),
        "mask_to_lengths": ops.mask_to_lengths(mask),
        "lengths_to_offsets": ops.lengths_to_offsets(lengths),
        "offsets_to_lengths": ops.offsets_to_lengths(offsets),
        "segment_ids": ops.segment_ids(offsets, ROWS),
        "position_ids": ops.position_ids(offsets, ROWS),
        "diag": ops.diag(matrices, -1, 2, 3),
        "diag_embed": matrices,
        "ravel_multi_index": ops.ravel_multi_index(cells, (3, 3), axis=-1, mode="wrap", order="F"),
        "unravel_index": ops.unravel_index(lengths, (-1, 2)),
    }
    return {f"op_{name}": result for name, result in results.items()}


def apply_converted(lengths, x):
    """With every option of `unpad` between them."""
    steps, n = keras.Input((None, 3), name="steps"), keras.Input((), dtype="int32", name="n")
    y = keras.layers.Conv1D(2, 3, 2, "same")(steps)
    y = keras.layers.MultiHeadAttention(2, 2)(y, y)
    counted = keras.Model([steps, n], [y, y[:, -1] + keras.ops.cast(n[:, None], "float32")])
    plain = keras.Sequential([keras.Input((None, 3)), keras.layers.GlobalMaxPooling1D()])
    y, last = unpad(counted, lengths={"steps": "n"}, size=ROWS)([x, lengths])
    largest = unpad(plain, value=np.nan)(ops.sequence_mask(x, lengths, value=np.nan))
    return {"unpad_steps": y, "unpad_last": last, "unpad_value": largest}


def build_model(sized=True, with_ops=False):
    """Its inputs and outputs are lists, in the order of the names that it also returns."""
    inputs = {
        name: keras.Input(
            batch_shape=(None, None, *a.shape[2:])[: a.ndim], dtype=a.dtype.name, name=name
        )
        for name, a in make_inputs(3, 3).items()
    }
    # The weight starts as the identity, so that training can run and the reference still holds.
    dense = keras.layers.Dense(3, use_bias=False, kernel_initializer="identity")
    given = {**inputs, "x": dense(inputs["x"])}
    outputs = apply_layers(**given, sized=sized)
    if with_ops:
        outputs |= apply_ops(**given) | apply_converted(given["lengths"], given["x"])
    return keras.Model(list(inputs.values()), list(outputs.values())), list(outputs)


if __name__ == "__main__":
    model, names = build_model(with_ops=True)
    model.layers[[layer.name for layer in model.layers].index("dense")].kernel.assign(
        np.eye(3)[::-1] * 2
    )
    inputs = make_inputs(4, 5)
    outputs = map(keras.ops.convert_to_numpy, model(list(inputs.values())))
    model.save(f"{sys.argv[1]}.keras")
    np.savez_compressed(f"{sys.argv[1]}.npz", **inputs, **dict(zip(names, outputs, strict=True)))
