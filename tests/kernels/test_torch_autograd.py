"""Whatever works with the kernels off gives the same with them on, for every op."""

import numpy as np
import pytest

from keras_seqops import kernels, ops
from tests import cases
from tests.frameworks import BACKEND, KERNELS_ON, assert_same, first, show, tensor

if BACKEND != "torch" or not KERNELS_ON:
    pytest.skip("for torch with kernels", allow_module_level=True)

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree, checkpoint


def gradient(y, x, **options):
    cotangent = torch.arange(y.numel(), dtype=y.dtype, device=y.device).view(y.shape)
    return torch.autograd.grad(y, x, cotangent, **options)[0]


def plainly(call, x, tensors):
    return gradient(call(x, tensors), x)


def second_derivative_through_a_zero_tensor(call, x, tensors):
    (slope,) = torch.autograd.grad(call(x, tensors).abs().sum(), x, create_graph=True)
    (slope**2).sum().backward()
    return x.grad + 0


def indices_overwritten_before_backward(call, x, tensors):
    y = call(x, tensors)
    for index in _pytree.tree_leaves({**tensors, "middle": []}):
        if index.is_cpu:
            index.numpy()[...] = 0  # which autograd cannot see
        index.zero_()
    return gradient(y, x)


def indices_from_inference_mode(call, x, tensors):
    with torch.inference_mode():
        tensors = _pytree.tree_map(torch.clone, tensors)
    return gradient(call(x, tensors), x)


def result_changed_in_place(call, x, tensors):
    return gradient(call(x, tensors).mul_(2), x) / 2


def backward_twice(call, x, tensors):
    y = call(x, tensors)
    gradient(y, x, retain_graph=True)
    return gradient(y, x)


def checkpointed(call, x, tensors):
    return gradient(checkpoint.checkpoint(call, x, tensors, use_reentrant=False), x)


def vectorized_jacobian(call, x, tensors):
    return torch.autograd.functional.jacobian(lambda x: call(x, tensors), x, vectorize=True)


def traced_backward(call, x, tensors):
    y = call(x, tensors)
    program = make_fx(lambda g: torch.autograd.grad(y, x, g, retain_graph=True)[0])(y.detach())
    return program(torch.arange(y.numel(), dtype=y.dtype, device=y.device).view(y.shape))


def functional_gradient(call, x, tensors):
    return torch.func.grad(lambda x: (call(x, tensors) ** 2).sum())(x)


SAME_AS_PLAINLY = [
    indices_overwritten_before_backward,
    indices_from_inference_mode,
    result_changed_in_place,
    backward_twice,
    checkpointed,
    traced_backward,
]
OTHERS = [second_derivative_through_a_zero_tensor, vectorized_jacobian, functional_gradient]


@pytest.mark.parametrize("use", SAME_AS_PLAINLY + OTHERS, ids=lambda use: use.__name__)
@pytest.mark.parametrize("op", cases.LAYOUTS)
def test_kernels_change_nothing(op, use):
    for seed, layout in enumerate(layout for name, layout in cases.DISTINCT if name == op):
        case = cases.draw(op, layout, 2 * seed + 1, shape=(3, 4, 2), sized=True)

        def run(use, mode, case=case):
            x, tensors = tensor(_pytree.tree_map(np.copy, [case.clean, case.tensors]))
            with kernels.use(mode):
                return use(lambda *a: first(case.call(ops, *a)), x.requires_grad_(), tensors)

        expected = run(plainly if use in SAME_AS_PLAINLY else use, "off")
        for mode in "off", "always":
            assert_same(run(use, mode), expected, 1e-5)


def test_one_buffer_serves_two_calls():
    x, buffer, total = torch.zeros(2, 3, requires_grad=True), np.zeros(2, "int32"), 0
    for buffer[:] in [2, 3], [1, 1]:
        total = total + ops.sequence_last(x, torch.from_numpy(buffer)).sum()
    total.backward()
    assert show(x.grad) == [[1, 1, 0], [1, 0, 1]]


@pytest.mark.parametrize("mode", ["off", "always"])
def test_returned_indices_are_the_callers_to_change(mode):
    x, count, offsets = tensor(
        [np.ones((2, 3), "f4"), np.full(2, 2, "i4"), np.arange(3, dtype="i4")]
    )
    with kernels.use(mode):
        for given in 2, count:
            lengths = ops.sequence_slice(x, start=0, count=given).lengths
            lengths[0] = 1
            assert show(lengths) == [1, 2]
        ops.unpack(x, offsets).lengths.zero_()
        ops.pack(x, count).offsets.zero_()
    assert (show(count), show(offsets)) == ([2, 2], [0, 1, 2])
