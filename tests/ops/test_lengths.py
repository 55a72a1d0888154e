import numpy as np
import pytest

from keras_seqops import ops
from tests.frameworks import COMPILERS, assert_same, compiled, show, tensor

pytestmark = pytest.mark.sample(8)


@pytest.mark.parametrize("compiler", ["eager", *COMPILERS])
@pytest.mark.parametrize("lengths", [[2, 1, 2], [1, 1, 1], [0, 3, 0, 0, 4, 0], [0], []])
def test_helpers_agree_with_loops(lengths, compiler):
    def helpers(lengths):
        mask, offsets = ops.lengths_to_mask(lengths, 5), ops.lengths_to_offsets(lengths)
        return (
            *(mask, offsets, ops.mask_to_lengths(mask), ops.offsets_to_lengths(offsets)),
            *(ops.segment_ids(offsets, 9), ops.position_ids(offsets, 9)),
        )

    spare = 9 - sum(lengths)
    expected = (
        [sum(lengths[:b]) for b in range(len(lengths) + 1)],
        lengths,
        lengths,
        [b for b, length in enumerate(lengths) for _ in range(length)] + [-1] * spare,
        [t for length in lengths for t in range(length)] + [0] * spare,
    )
    mask, *others = compiled(helpers, compiler)(tensor(np.array(lengths, "int32")))
    assert show(mask) == [[t < length for t in range(5)] for length in lengths]
    assert_same(others, tuple(np.array(values, "int32") for values in expected))


def test_sizes_default_to_exact():
    assert show(ops.lengths_to_mask([1, 2])) == [[True, False], [True, True]]
    assert tuple(ops.lengths_to_mask([]).shape) == (0, 0)
    assert show(ops.segment_ids([0, 1, 2, 3])) == [0, 1, 2]
    assert show(ops.position_ids(ops.lengths_to_offsets([2, 1, 2]))) == [0, 1, 0, 0, 1]


def test_expand_resizes_a_mask():
    mask = [[0, 1, 0], [1, 0, 0]]
    assert show(ops.sequence_expand([7, 8], mask=mask, size=2)) == [[0, 7], [8, 0]]
    assert show(ops.sequence_expand([7, 8], mask=mask, size=4)) == [[0, 7, 0, 0], [8, 0, 0, 0]]
