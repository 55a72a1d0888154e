"""What the modes mean for eager calls, on TensorFlow and torch alike."""

import pytest

from keras_seqops import kernels, ops
from keras_seqops.kernels._choose import _binding
from tests import cases
from tests.frameworks import KERNELS_ON, needs_kernels, tensor, vjp


@needs_kernels
@pytest.mark.skipif(KERNELS_ON and _binding.sees_gpu(), reason="counts calls of the CPU kernel")
@pytest.mark.parametrize(("op", "layout"), cases.DISTINCT)
def test_each_op_and_its_gradient_take_one_kernel_call(op, layout, kernel_calls):
    case = cases.draw(op, layout)
    for mode, calls in ("auto", 2), ("off", 0):
        with kernels.use(mode):
            vjp(lambda x: case.call(ops, x), tensor(case.x), tensor(case.cotangent()))
        assert kernel_calls() == calls
