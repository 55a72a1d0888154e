"""The torch binding. Where there is a GPU, Keras puts the tensors there."""

import keras
import numpy as np
import pytest

from keras_seqops import kernels, ops
from tests import reference
from tests.frameworks import ALL_COMPILERS, BACKEND, KERNELS_ON, assert_same, compiled, tensor

if BACKEND != "torch" or not KERNELS_ON:
    pytest.skip("for torch with kernels", allow_module_level=True)

import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
needs_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs tensors in host memory")
X = np.arange(24, dtype="float32").reshape(2, 3, 4)
LENGTHS = np.array([2, 3], "int32")


@needs_cpu
@pytest.mark.slow
@pytest.mark.parametrize("compiler", ALL_COMPILERS)
def test_compiled_code_uses_no_kernel(compiler, kernel_calls):
    with kernels.use("always"):
        result = compiled(ops.sequence_last, compiler)(*tensor([X, LENGTHS]))
    assert_same(result, reference.sequence_last(X, lengths=LENGTHS))
    assert kernel_calls() == 0


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("op", ["sequence_reverse", "sequence_pool", "sequence_softmax"])
def test_views_as_input(op):
    x, lengths = tensor([X, LENGTHS])
    expected = getattr(reference, op)(X, lengths=LENGTHS)
    unaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    strided = x.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    for view in unaligned, strided:
        assert_same(getattr(ops, op)(view, lengths.repeat_interleave(2)[::2]), expected, 1e-6)


def test_other_views():
    x = tensor(X).requires_grad_()
    ops.sequence_mask(x, LENGTHS).sum().backward()  # whose cotangent has stride 0
    assert_same(x.grad, reference.sequence_mask(np.ones_like(X), lengths=LENGTHS))
    negated = torch.complex(x, x).detach().conj().imag
    assert_same(ops.sequence_last(negated), -X[:, -1])


@needs_cpu
@pytest.mark.parametrize("op", [ops.sequence_reverse, ops.sequence_pool, ops.sequence_softmax])
@pytest.mark.slow
def test_unaligned_rows_on_emulated_cuda(op, emulated_cuda):
    x = torch.cat([torch.zeros(1), torch.tensor(X).flatten()])[1:].view(X.shape)
    assert_same(op(x, LENGTHS), getattr(reference, op.__name__)(X, lengths=LENGTHS), 1e-6)


def test_indices_follow_the_device_that_keras_is_given():
    x, lengths = tensor([X, LENGTHS])
    with keras.device("meta"):
        for mode in "off", "auto":
            with kernels.use(mode):
                assert ops.sequence_reverse(x, lengths).is_meta


def test_a_shape_seen_before_is_still_checked():
    ops.sequence_last(*tensor([X, LENGTHS]))
    if not torch.cuda.is_available():
        with pytest.raises(ValueError, match="received 4 in row 1"):
            ops.sequence_last(*tensor([X, LENGTHS + 1]))
    with pytest.raises(ValueError, match="at most one"):
        ops.sequence_last(*tensor([X, LENGTHS]), offsets=tensor(LENGTHS))


@needs_cpu
def test_results_do_not_depend_on_the_number_of_threads():
    x, before, results = torch.randn(8, 5000, 16), torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append((ops.sequence_pool(x), ops.sequence_softmax(x)))
    torch.set_num_threads(before)
    assert_same(*results)


def test_a_batch_above_65535():
    lengths = np.arange(70_000, dtype="int32") % 4
    x = tensor(np.ones((70_000, 3), "float32"))
    for where in {"lengths": lengths}, {"mask": np.arange(3)[::-1] < lengths[:, None]}:
        values, offsets = ops.pack(ops.sequence_reverse(x, **where), **where)
        assert_same(
            ops.sequence_pool(values, offsets=offsets, mode="sum"), lengths.astype("float32")
        )


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    x = tensor(np.zeros(1, "float16")).new_ones(2**10 + 1, 2**11, 2**10)
    x[-1, :3] = tensor(np.array([[2], [3], [4]], "float16"))
    lengths = [1] * 2**10 + [3]
    assert ops.sequence_reverse(x, lengths)[-1, :4, -1].tolist() == [4, 3, 2, 1]
    assert ops.sequence_pool(x, lengths)[-2:, -1].tolist() == [1, 3]
    assert ops.sequence_softmax(x, lengths)[-1, :4, -1].argsort().tolist() == [3, 0, 1, 2]


def chain(x, lengths):
    values, offsets = ops.pack(ops.sequence_reverse(x, lengths), lengths, size=6)
    return ops.sequence_pool(values, offsets=offsets, mode="sum")


@needs_gpu
def test_a_stream_other_than_the_default():
    source, lengths = tensor([X, LENGTHS])
    x, stream = torch.zeros_like(source), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would now read zeros
        result = chain(x.copy_(source), lengths)
    stream.synchronize()
    assert_same(result, reference.sequence_pool(X, "sum", lengths=LENGTHS))


@needs_gpu
def test_cuda_graph_capture():
    """Capture also fails if anything waits for the device."""
    x, lengths = tensor([X, LENGTHS])
    chain(x, lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain(x, lengths)
    lengths -= 1
    graph.replay()
    assert_same(result, reference.sequence_pool(X, "sum", lengths=LENGTHS - 1))
