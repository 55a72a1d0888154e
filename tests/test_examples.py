import numpy as np
import pytest

from examples import grid_covariance, japanese_vowels, plaid, speaker_strings
from keras_seqops import predict, unpad
from tests.frameworks import needs_autodiff, numpy, once_per_backend, only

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


@needs_autodiff
@pytest.mark.slow
def test_the_plaid_model_is_audited_converted_and_trained(capsys):
    plaid.main(epochs=2)
    output = capsys.readouterr().out
    assert "reads the padding" in output
    accuracies = {line.split()[-2] for line in output.splitlines() if line.startswith("padded")}
    assert len(accuracies) == 1
    assert float(accuracies.pop().rstrip("%")) > 20  # of 11 kinds


@only("tensorflow")
@pytest.mark.slow
def test_live_speakers_are_recognized_from_the_onnx_file(capsys, tmp_path):
    from examples import live_speakers

    live_speakers.main(tmp_path / "plot.png", epochs=10)
    accuracy, error, _ = (line.split()[-1] for line in capsys.readouterr().out.splitlines()[-3:])
    assert float(accuracy.rstrip("%")) > 90
    assert float(error) < 1e-4
    assert (tmp_path / "plot.png").exists()


def test_labels_in_error_are_counted_by_edits():
    logits = np.eye(4)[[0, 1, 1, 0, 1, 3]]
    assert speaker_strings.error_rate([logits], [np.array([1, 2, 3, 3])]) == 2 / 4


@needs_autodiff
@pytest.mark.slow
def test_the_speaker_model_learns_through_ctc():
    model = unpad(speaker_strings.build_model(), value=0)
    speaker_strings.train(model, epochs=3)
    sounds, labels = speaker_strings.strings("test", 64, 2)
    assert speaker_strings.error_rate(predict(model, sounds, verbose=0), labels) < 0.3


@needs_autodiff
def test_the_grid_model_learns_the_variances(capsys):
    grid_covariance.main()
    matrix = capsys.readouterr().out.splitlines()[-2:]
    numbers = np.array("".join(matrix).replace("[", " ").replace("]", " ").split(), float)
    np.testing.assert_allclose(numbers, [3, 0, 0, 4], atol=0.4)
