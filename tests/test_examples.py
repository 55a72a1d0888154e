import numpy as np
import pytest

from examples import grid_covariance, japanese_vowels, packed_encoder
from tests.frameworks import needs_autodiff, numpy, once_per_backend

pytestmark = once_per_backend


def test_the_vowel_model_is_blind_to_padding():
    rng = np.random.default_rng(0)
    sequences = [rng.normal(size=(length, 12)).astype("float32") for length in (2, 5)]
    model = japanese_vowels.build_model()
    alone = numpy(model(japanese_vowels.pad(sequences[:1], 2)))
    for side in "pre", "post":
        padded = numpy(model(japanese_vowels.pad(sequences, 6, side)))
        np.testing.assert_allclose(padded[:1], alone, atol=1e-5)


@needs_autodiff
@pytest.mark.slow
def test_the_vowel_model_reaches_96_percent(capsys):
    japanese_vowels.main()
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("padded")]
    assert len(rows) == 3
    assert all(float(row.split()[-2].rstrip("%")) >= 96 for row in rows)


def test_the_packed_encoder_gives_the_outputs_of_the_padded_one():
    inputs, _, rows = packed_encoder.make_data(batches=1)
    encoder, twin = packed_encoder.Encoder(), packed_encoder.Encoder()
    packed, padded = encoder.packed_model(rows + 5), twin.padded_model()
    twin.copy_weights(encoder)
    ours, theirs = (model.predict(inputs, verbose=0) for model in (packed, padded))
    np.testing.assert_allclose(ours, theirs, atol=1e-5, equal_nan=False)


@needs_autodiff
def test_the_grid_model_learns_the_variances(capsys):
    grid_covariance.main()
    matrix = capsys.readouterr().out.splitlines()[-2:]
    numbers = np.array("".join(matrix).replace("[", " ").replace("]", " ").split(), float)
    np.testing.assert_allclose(numbers, [3, 0, 0, 4], atol=0.4)
