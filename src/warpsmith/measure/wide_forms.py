"""Operations that PyTorch has only in narrow dtypes, spelled so that they run in any."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from warpsmith.base.errors import Unsupported
from warpsmith.measure.trees import FLOATS


def _scaled_mm(
    a: torch.Tensor,
    mat2: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """PyTorch's own has no wide form, and on a GPU sums with fewer bits than float32."""
    shapes = (tuple(scale_a.shape), tuple(scale_b.shape))
    per_row = shapes == ((len(a), 1), (1, mat2.shape[1]))
    if scale_result is not None or not (per_row or scale_a.numel() == scale_b.numel() == 1):
        raise Unsupported("it scales blocks of a product, or its result")
    if out_dtype not in FLOATS or scale_a.dtype not in FLOATS:
        raise Unsupported("it multiplies into FP8, or under FP8 scales")
    product = a.to(out_dtype) @ mat2.to(out_dtype) * scale_a * scale_b
    return product if bias is None else product + bias


def _grouped_mm(
    a: torch.Tensor,
    mat2: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """A product for each expert. `offs` ends each one's share of an operand that is a matrix."""
    if bias is not None:
        raise Unsupported("it adds a bias to a grouped product")
    if offs is None:
        return a @ mat2
    shares = list(itertools.starmap(slice, itertools.pairwise([0, *offs.tolist()])))
    if a.ndim == mat2.ndim:
        return torch.stack([a[:, share] @ mat2[share] for share in shares])
    if a.ndim == 3:
        return _grouped_mm(mat2.mT, a.mT, offs).mT
    rows = torch.cat([a[share] @ weight for share, weight in zip(shares, mat2, strict=True)])
    return F.pad(rows, (0, 0, 0, len(a) - len(rows)))  # PyTorch leaves these rows unwritten


WIDE_FORMS: dict[str, Callable[..., torch.Tensor]] = {
    "_scaled_mm": _scaled_mm,
    "_grouped_mm": _grouped_mm,
}
