"""What a collective accepts, and the signature by which GPUs compare their calls."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from warpsmith.base.errors import InputError
from warpsmith.distributed.routes import CALLS
from warpsmith.measure.trees import is_wrapper

OPS = ("sum", "avg", "prod", "min", "max")  # in the order of elements.cuh
TORCH_OPS = {op: getattr(dist.ReduceOp, "PRODUCT" if op == "prod" else op.upper()) for op in OPS}
FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
NUMBERS = *FLOATS, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
_DTYPES = sorted({x for x in vars(torch).values() if isinstance(x, torch.dtype)}, key=str)
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}
_ALGORITHMS = None, "one-shot", "two-shot"
_WIDTH_BITS, _SIZE_BITS = 20, 46


class Call(NamedTuple):
    """All that the ranks must have in common."""

    name: str
    dtype: torch.dtype = torch.uint8
    elements: int = 0
    op: str = "sum"
    algorithm: str | None = None
    width: int = 0  # of the rows that are normalised

    def facts(self) -> dict[str, Any]:
        """In the order in which a difference is best told: a size can decide the algorithm."""
        sizes = {"number of elements": self.elements, "width": self.width}
        dtype = str(self.dtype).removeprefix("torch.")
        return {"dtype": dtype, **sizes, "op": self.op, "algorithm": self.algorithm}

    def signature(self) -> int:
        """60 bits that lose nothing. The lowest three are never all 0, as a user's kernel's are."""
        size = self.elements
        if self.width:
            size = size // self.width << _WIDTH_BITS | self.width
        if size >> _SIZE_BITS or self.width >> _WIDTH_BITS:
            raise InputError(
                f"{self.name} takes under {2**_WIDTH_BITS} columns and under "
                f"{2 ** (_SIZE_BITS - _WIDTH_BITS)} rows, not {self.elements} elements in rows "
                f"of {self.width}"
            )
        how = OPS.index(self.op) * 3 + _ALGORITHMS.index(self.algorithm)
        return (
            ((size * 128 + _DTYPE_NUMBERS[self.dtype]) * 16 + how) * 8 + 1 + CALLS.index(self.name)
        )


def read(signature: int) -> tuple[str, dict[str, Any]]:
    """The call's name and facts."""
    rest, name = divmod(signature, 8)
    if not name:
        return "a kernel of your own", {"tag": rest}
    rest, how = divmod(rest, 16)
    elements, dtype = divmod(rest, 128)
    width = 0
    if CALLS[name - 1] == "all_reduce_rms_norm":
        rows, width = divmod(elements, 2**_WIDTH_BITS)
        elements = rows * width
    op, algorithm = OPS[how // 3], _ALGORITHMS[how % 3]
    return CALLS[name - 1], Call("", _DTYPES[dtype], elements, op, algorithm, width).facts()


def check_tensor(call: str, name: str, x: Any, device: torch.device, written: bool = False) -> None:
    if not isinstance(x, torch.Tensor) or is_wrapper(x):
        raise InputError(f"{call}: {name} is a plain tensor, not {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise InputError(f"{call}: {name} must be dense, and is sparse, nested or quantized")
    if x.device != device:
        raise InputError(f"{call}: {name} is on {x.device}, and the communicator on {device}")
    if (
        written
        and not x.is_contiguous()
        and any(n > 1 and not s for n, s in zip(x.shape, x.stride()))
    ):
        raise InputError(f"{call}: {name} is written to, so it cannot be an expanded tensor")


def check_parts(call: str, whole: torch.Tensor, part: torch.Tensor, size: int) -> None:
    if whole.dtype != part.dtype:
        raise InputError(f"{call}: the tensors differ in dtype: {whole.dtype} and {part.dtype}")
    if whole.numel() != size * part.numel():
        raise InputError(
            f"{call}: {size} parts of {part.numel()} elements make {size * part.numel()}, "
            f"and the whole has {whole.numel()}"
        )


def check_algorithm(call: str, algorithm: Any) -> None:
    if algorithm not in _ALGORITHMS:
        raise InputError(f'{call}: algorithm is "one-shot" or "two-shot", not {algorithm!r:.40}')


def op_name(call: str, op: Any, dtype: torch.dtype) -> str:
    """`op` is a name or a `ReduceOp`."""
    if isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType):
        op = next((name for name, theirs in TORCH_OPS.items() if op == theirs), op)
    if not isinstance(op, str) or op not in OPS:
        raise InputError(f"{call}: op is one of {', '.join(OPS)}, not {op!r:.40}")
    if dtype in FLOATS:
        return op
    if dtype.is_complex:
        allowed = op in ("sum", "avg")
    else:
        allowed = op != "avg" and (dtype in NUMBERS or dtype == torch.bool)
    if not allowed:
        raise InputError(f"{call}: there is no {op} of {dtype}")
    return op


def check_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: Any) -> None:
    call, tensors = "all_reduce_rms_norm", (x, residual, weight)
    if x.dtype not in FLOATS or not x.dtype == residual.dtype == weight.dtype:
        dtypes = ", ".join(str(tensor.dtype) for tensor in tensors)
        raise InputError(f"{call}: x, residual and weight have one floating dtype, not {dtypes}")
    if not x.ndim or residual.shape != x.shape or weight.shape != x.shape[-1:]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise InputError(
            f"{call}: x, residual and weight are [..., n], [..., n], [n], not {shapes}"
        )
    if isinstance(eps, bool) or not isinstance(eps, int | float) or not eps >= 0:
        raise InputError(f"{call}: eps is a number that is not negative, not {eps!r:.40}")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise InputError(f"{call} has no derivative: call it under torch.no_grad()")


def dense(x: torch.Tensor) -> torch.Tensor:
    """`x` itself if its memory holds its values in order, or else a copy that does."""
    if x.is_contiguous() and not (x.is_conj() or x.is_neg()):
        return x
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())


def apart(x: torch.Tensor, out: torch.Tensor, in_place: int) -> torch.Tensor:
    """`x`, or a copy if it overlaps `out` in any way but by starting `in_place` bytes after it."""
    gap = x.data_ptr() - out.data_ptr()
    return x.detach().clone() if -x.nbytes < gap < out.nbytes and gap != in_place else x


def as_numbers(x: torch.Tensor, op: str) -> tuple[torch.Tensor, str]:
    """A view with one of NUMBERS for its dtype, and what `op` is for that."""
    if x.dtype == torch.bool:
        return x.view(torch.uint8), "max" if op in ("sum", "max") else "min"
    return (torch.view_as_real(x.detach()) if x.dtype.is_complex else x), op
