"""A transformer encoder that packs inside the model, and so pays only for its real steps.

Embeddings, norms, projections and feed-forward layers work on packed rows. Only attention sees
padding. With the same weights, an ordinary padded model gives the same outputs.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqops import layers
from keras_seqops.ops import lengths_to_mask, position_ids

VOCABULARY, TIME, WIDTH, HEADS, BATCH = 64, 96, 128, 4, 32
Tensor = Any


class Attention(keras.layers.Layer):
    """Self-attention over padded queries, keys and values, side by side in one tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.supports_masking = True

    def call(self, projected: Tensor, valid: Tensor) -> Tensor:
        heads = ops.reshape(projected, (-1, TIME, 3 * HEADS, WIDTH // HEADS))
        queries, keys, values = ops.split(ops.transpose(heads, (0, 2, 1, 3)), 3, axis=1)
        scores = ops.matmul(queries * (WIDTH // HEADS) ** -0.5, ops.swapaxes(keys, 2, 3))
        weights = ops.softmax(scores + ops.where(valid[:, None, None], 0.0, -1e9))
        mixed = ops.transpose(ops.matmul(weights, values), (0, 2, 1, 3))
        return ops.reshape(mixed, (-1, TIME, WIDTH))


class Encoder:
    """The layers with weights, for one model of either kind."""

    def __init__(self, blocks: int = 2) -> None:
        dense, norm = keras.layers.Dense, keras.layers.LayerNormalization
        self.tokens = keras.layers.Embedding(VOCABULARY, WIDTH)
        self.positions = keras.layers.Embedding(TIME, WIDTH)
        self.blocks = [
            [norm(), dense(3 * WIDTH), dense(WIDTH), norm(), dense(4 * WIDTH, "gelu"), dense(WIDTH)]
            for _ in range(blocks)
        ]
        self.head = dense(2)

    def copy_weights(self, other: "Encoder") -> None:
        for mine, theirs in zip(*(keras.tree.flatten(vars(e)) for e in (self, other)), strict=True):
            mine.set_weights(theirs.get_weights())

    def encode(self, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        x = self.tokens(tokens) + self.positions(positions)
        for first_norm, project, merge, second_norm, expand, contract in self.blocks:
            x = x + merge(attend(project(first_norm(x))))
            x = x + contract(expand(second_norm(x)))
        return x

    def padded_model(self) -> keras.Model:
        tokens, lengths = inputs = _inputs()
        valid = lengths_to_mask(lengths, TIME)
        positions = ops.cumsum(ops.ones_like(tokens), axis=1) - 1
        x = self.encode(tokens, positions, lambda projected: Attention()(projected, valid))
        return keras.Model(inputs, self.head(layers.SequencePool()([x, lengths])))

    def packed_model(self, rows: int) -> keras.Model:
        """`rows` must hold the real steps of any one batch."""
        _, lengths = inputs = _inputs()
        valid = lengths_to_mask(lengths, TIME)
        tokens, offsets = layers.Pack(rows)(inputs)

        def attend(projected: Tensor) -> Tensor:
            padded = layers.Unpack(TIME)([projected, offsets]).values
            return layers.Pack(rows)([Attention()(padded, valid), lengths]).values

        x = self.encode(tokens, position_ids(offsets, rows), attend)
        return keras.Model(inputs, self.head(layers.SequencePool(packed=True)([x, offsets])))


def _inputs() -> list[Tensor]:
    return [keras.Input((TIME,), dtype="int32"), keras.Input((), dtype="int32")]


def make_data(batches: int) -> tuple[list[np.ndarray], np.ndarray, int]:
    """Token sequences that fill a third of their batch, labels, and the rows that a batch needs.

    The label says whether most of a sequence's tokens are in the upper half of the vocabulary.
    """
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 2 * TIME // 3, batches * BATCH).astype("int32")
    tokens = rng.integers(0, VOCABULARY, (len(lengths), TIME)).astype("int32")
    upper = (tokens >= VOCABULARY // 2) & (np.arange(TIME) < lengths[:, None])
    rows = int(lengths.reshape(batches, BATCH).sum(1).max())
    return [tokens, lengths], (2 * upper.sum(1) > lengths).astype("int32"), rows


def main() -> None:
    keras.utils.set_random_seed(0)
    inputs, labels, rows = make_data(batches=16)
    encoder, twin = Encoder(), Encoder()
    packed, padded = encoder.packed_model(rows), twin.padded_model()
    print(f"{rows} packed rows stand for {BATCH * TIME} padded steps")

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    packed.compile(keras.optimizers.Adam(5e-4), loss, metrics=["accuracy"])
    # Shuffling would make other batches, which might need more rows.
    packed.fit(inputs, labels, batch_size=BATCH, epochs=4, shuffle=False, verbose=2)

    twin.copy_weights(encoder)
    ours, theirs = (model.predict(inputs, BATCH, verbose=0) for model in (packed, padded))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    print(f"Largest difference from the padded model: {np.abs(ours - theirs).max():.1e}")


if __name__ == "__main__":
    main()
