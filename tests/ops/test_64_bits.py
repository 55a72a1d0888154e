"""JAX and torch with Keras's default, which narrows 64-bit types."""

import keras
import pytest

from tests import processes
from tests.frameworks import once_per_backend, only

PROGRAM = """
import sys
import keras, numpy as np, pytest
from keras_seqops import kernels, ops

others = {"jax": ["tensorflow", "torch"], "torch": ["tensorflow", "jax"]}[keras.config.backend()]
assert not any(name in sys.modules for name in others if name not in imported_by_keras)

assert "int32" in str(ops.sequence_last(np.array([[1, 2]]), np.array([2])).dtype)
assert "int32" in str(ops.ravel_multi_index(np.array([[1], [2]]), (-1, 4)).dtype)
for call in [
    lambda: ops.unravel_index([2**33], (2**20, 2**20)),
    lambda: ops.unravel_index([2**33], (-1, 2)),
    lambda: ops.ravel_multi_index([2**30, 0], (-1, 8)),
    lambda: ops.sequence_last(np.array([[2**33]])),
]:
    with pytest.raises(ValueError, match="KERAS_X64_MODE=explicit_x64"):
        call()

if keras.config.backend() == "torch":
    import torch

    for mode in ("off", "always"):
        with kernels.use(mode):
            ids = ops.sequence_reverse(torch.tensor([[2**40, 1, 0]]), torch.tensor([2]))
            assert ids.tolist() == [[1, 2**40, 0]]
            x = torch.rand(5, 2, dtype=torch.float64, requires_grad=True)
            softmax = lambda x: ops.sequence_softmax(x, offsets=[0, 2, 5])
            assert torch.autograd.gradgradcheck(softmax, x)
print("checked")
"""


@pytest.mark.slow
@only("jax", "torch")
@once_per_backend
@pytest.mark.skipif(not hasattr(keras.config, "x64_mode"), reason="this Keras has no such mode")
def test_with_64_bits_off():
    program = "import sys, keras; imported_by_keras = set(sys.modules)" + PROGRAM
    assert "checked" in processes.run("-c", program, KERAS_X64_MODE="off")
