"""`Ravel` and `Diag` in a model: learn the noise covariance of a sensor in each cell of a grid."""

import keras
import numpy as np

from keras_seqops import layers

GRID = (3, 4)


def main() -> None:
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    cells = rng.integers(0, GRID, (16384, 2))
    noise = rng.normal(size=cells.shape) * np.sqrt(1 + cells)  # variances: 1 + row, 1 + column

    cell = keras.Input((2,), dtype="int32")
    index = layers.Ravel(GRID)(cell)  # (row, column) -> one index for the embedding
    variances = keras.ops.exp(keras.layers.Embedding(GRID[0] * GRID[1], 2)(index))
    model = keras.Model(cell, layers.Diag()(variances))  # (batch, 2) -> (batch, 2, 2)

    model.compile(keras.optimizers.Adam(0.03), "mse")
    model.fit(cells, noise[:, :, None] * noise[:, None], batch_size=2048, epochs=20, verbose=0)
    covariance = model.predict(np.array([[2, 3]]), verbose=0)[0]
    print("Covariance in cell (2, 3), whose true variances are 3 and 4:")
    print(covariance.round(1))


if __name__ == "__main__":
    main()
