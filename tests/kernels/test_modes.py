"""What the modes mean for eager calls, on TensorFlow and torch alike."""

import threading

import pytest

from keras_seqops import kernels, ops
from keras_seqops.kernels._choose import binding
from keras_seqops.kernels._mode import current_mode
from tests import cases
from tests.frameworks import KERNELS_ON, needs_kernels, tensor, vjp


@needs_kernels
@pytest.mark.skipif(KERNELS_ON and binding.sees_gpu(), reason="counts calls of the CPU kernel")
@pytest.mark.parametrize(("op", "layout"), cases.DISTINCT)
def test_each_op_and_its_gradient_take_one_kernel_call(op, layout, kernel_calls):
    case = cases.draw(op, layout)
    for mode, calls in ("auto", 2), ("off", 0):
        with kernels.use(mode):
            vjp(lambda x: case.call(ops, x), tensor(case.x), tensor(case.cotangent()))
        assert kernel_calls() == calls


def test_overlapping_blocks_in_two_threads_each_end_their_own_mode():
    before, seen = current_mode(), []
    entered, left = threading.Event(), threading.Event()

    def other():
        with kernels.use("always"):
            entered.set()
            left.wait()
            seen.append(current_mode())

    with kernels.use("auto"):
        (thread := threading.Thread(target=other)).start()
        entered.wait()
        seen.append(current_mode())
    left.set()
    thread.join()
    assert [*seen, current_mode()] == ["auto", "always", before]


@needs_kernels
@pytest.mark.parametrize("device", ["mps", "xpu", "rocm"])
def test_always_refuses_another_accelerator(device, monkeypatch, kernel_calls):
    monkeypatch.setattr(binding, "device_of", lambda x: device)
    with kernels.use("auto"):
        ops.sequence_last([[1.0]])
    assert kernel_calls() == 0
    with kernels.use("always"), pytest.raises(RuntimeError, match=f"not {device}"):
        ops.sequence_last([[1.0]])
