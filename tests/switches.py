"""PyTorch's public switches that change what a vendor's kernel computes, each as a context."""

import contextlib
from functools import partial

import torch
from torch.backends import cuda, cudnn


@contextlib.contextmanager
def switched(read, write, value):
    before = read()
    assert before != value
    write(value)
    try:
        yield
    finally:
        write(before)


def attribute(owner, name, value):
    return partial(switched, partial(getattr, owner, name), partial(setattr, owner, name), value)


def attention(name):
    read, write = getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp")
    return partial(switched, read, write, False)


SWITCHES = {
    "determinism": partial(
        switched,
        torch.are_deterministic_algorithms_enabled,
        torch.use_deterministic_algorithms,
        True,
    ),
    "TF32 in products": attribute(cuda.matmul, "fp32_precision", "tf32"),
    "TF32 in convolutions": attribute(cudnn.conv, "fp32_precision", "ieee"),
    "TF32 in recurrent layers": attribute(cudnn.rnn, "fp32_precision", "ieee"),
    "sums in float16": attribute(cuda.matmul, "allow_fp16_accumulation", True),
    "float16 parts": attribute(cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
    "bfloat16 parts": attribute(cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    "cuDNN": attribute(cudnn, "enabled", False),
    "cuDNN's determinism": attribute(cudnn, "deterministic", True),
    **{f"{n} attention": attention(n) for n in ("cudnn", "flash", "mem_efficient", "math")},
    "narrow sums in attention": partial(
        switched,
        cuda.fp16_bf16_reduction_math_sdp_allowed,
        cuda.allow_fp16_bf16_reduction_math_sdp,
        True,
    ),
}
