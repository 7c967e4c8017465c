"""A tensor that stands for others has no address that a kernel could read."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import warpsmith
from warpsmith.compiler.kernel import Kernel, Options

TEXT = "y[i] = sum[j](exp(x[i,j]))"


def test_a_collectives_result_may_be_an_input_or_a_gradient(device):
    """PyTorch's tensor parallelism hands out both."""
    kernel = Kernel(TEXT, Options(emitter="triton"))
    x, seed = torch.randn(5, 40, device=device), torch.randn(5, device=device)
    for wrap in torch.clone, AsyncCollectiveTensor:  # the second has the first's sizes
        assert_close(kernel(x=wrap(x)), x.exp().sum(1))
        leaf = x.clone().requires_grad_()
        kernel(x=leaf).backward(wrap(seed))
        assert_close(leaf.grad, x.exp() * seed[:, None])


def test_any_other_is_refused_by_name():
    x = torch.randn(5, 40)
    with pytest.raises(warpsmith.InputError, match="takes plain tensors, not a TwoTensor"):
        warpsmith.kernel(TEXT)(x=TwoTensor(x, x + 1))
