"""PyTorch's switches that a CUDA graph goes stale by. Written models get a copy of this module."""

from typing import Any

import torch


def vendor_modes() -> tuple[Any, Any]:
    """Those of precision and determinism, which a backward pass reads anew, and attention's.

    Attention's order of preference is not among them: PyTorch itself sets it in the first call.
    Nor is a mere preference for one library or algorithm.
    """
    flags: Any = torch._C  # the public properties cost microseconds, and this runs for each call
    numerics = (
        flags._get_deterministic_algorithms(),
        flags._get_deterministic_algorithms_warn_only(),
        flags._get_fp32_precision_getter("cuda", "matmul"),
        flags._get_fp32_precision_getter("cuda", "conv"),
        flags._get_fp32_precision_getter("cuda", "rnn"),
        flags._get_cublas_allow_fp16_accumulation(),
        flags._get_cublas_allow_fp16_reduced_precision_reduction(),
        flags._get_cublas_allow_bf16_reduced_precision_reduction(),
        flags._get_cudnn_enabled(),
        flags._get_cudnn_deterministic(),
    )
    attention = (
        flags._get_cudnn_sdp_enabled(),
        flags._get_flash_sdp_enabled(),
        flags._get_mem_efficient_sdp_enabled(),
        flags._get_math_sdp_enabled(),
        flags._get_math_sdp_allow_fp16_bf16_reduction(),
    )
    return numerics, attention
