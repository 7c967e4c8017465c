"""The one comparator: is a candidate as close to the truth as eager PyTorch is?

It agrees if its error, in norm and in the tail, is at most twice eager's plus a few roundings.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

MOST_DRAWS = 24
_FEW = 30  # elements that make up an error
_TAIL_SLACK = 4  # the worst of many elements is several times the typical one
_MASK_VALUE = -9e3  # -1e4, as bfloat16 rounds it, is the mildest value in use for "masked"


@dataclass(frozen=True)
class Verdict:
    """Truthy where the candidate agrees. The errors are those of the output nearest its limit."""

    ok: bool
    reason: str
    error: float = math.inf  # relative, in norm; for integers, the fraction that is wrong
    eager_error: float = 0.0
    truth: str = ""  # what the errors were measured against, such as "float64"
    draws: int = 0  # sets of inputs tried, the example included
    notes: tuple[str, ...] = ()  # whatever made the check weaker than usual
    out_of_memory: bool = False
    random: bool = False  # whether the reference draws random numbers

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "; ".join((self.reason, *self.notes))


def compare(
    truth: torch.Tensor,
    eager: torch.Tensor,
    candidate: torch.Tensor,
    *,
    narrowest: torch.dtype | None = None,
    name: str = "the result",
) -> Verdict:
    """Judge one tensor. Give `narrowest` if the program used a narrower dtype than its result's.

    For results of a few elements, stack several draws: one draw is too noisy to judge.
    """
    if reason := mismatch(eager, candidate) or mismatch(eager, truth, values_only=True):
        return Verdict(False, f"{name} {reason}")
    pool = Pool(name, slack(eager.dtype, narrowest or eager.dtype))
    pool.add(truth, eager, candidate)
    return pool.verdict()


def mismatch(eager: torch.Tensor, other: torch.Tensor, *, values_only: bool = False) -> str:
    """How two tensors differ in anything but their values; empty if they do not."""
    if other.shape != eager.shape:
        return f"has shape {tuple(other.shape)} where eager gives {tuple(eager.shape)}"
    if not values_only and other.dtype != eager.dtype:
        return f"has dtype {other.dtype} where eager gives {eager.dtype}"
    if not values_only and other.device != eager.device:
        return f"is on {other.device} where eager's is on {eager.device}"
    return ""


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def slack(*dtypes: torch.dtype, scale: float = 1.0) -> float:
    """A few roundings of the narrowest of these dtypes, as a relative error.

    Two for 16 bits, where the arithmetic in between runs wider. Sixteen for float32, where the
    order of a sum shows, and more on large inputs, where exp magnifies its argument's rounding.
    Many for float64, where eager is its own truth and its error cannot be seen.
    """
    eps = max((torch.finfo(dtype).eps for dtype in dtypes if is_inexact(dtype)), default=0.0)
    return eps if eps > 1e-4 else max(8 * eps, 1e-12) * max(1.0, scale / 2)


def value_range(values: torch.Tensor) -> tuple[float, float]:
    """The least and the greatest, in one pass. Both are NaN if any value is."""
    ends = [torch.stack(torch.aminmax(computable(part))) for (part,) in chunks(values)]
    low, high = torch.stack(torch.aminmax(torch.cat(ends))).tolist() if ends else (0.0, 0.0)
    return low, high


def mask_level(values: torch.Tensor) -> float:
    """The level below which entries stand for "masked": far under the rest, with nothing between.

    Minus infinity if there are none. Such entries would swamp any measure of magnitude.
    """
    if not math.isfinite(low := value_range(values)[0]):
        low = min(_finite(part).min().item() for (part,) in chunks(values))
    if low > _MASK_VALUE:
        return -math.inf
    ordinary = False
    for (part,) in chunks(values):
        part = _finite(part)
        if ((part > low / 4) & (part.abs() > -low / 50)).any():
            return -math.inf
        ordinary = ordinary or bool((part > low / 4).any())
    return low / 4 if ordinary else -math.inf


def rms(values: torch.Tensor) -> float:
    """The root mean square, with NaN and infinities counted as zeros."""
    squares = sum(_norm(_finite(part)) ** 2 for (part,) in chunks(as_real(values)))
    return math.sqrt(squares / max(values.numel(), 1))


def chunks(*tensors: torch.Tensor) -> Iterator[Sequence[torch.Tensor]]:
    """Matching views of tensors of one shape, each small enough to convert to float64."""
    first = tensors[0]
    if first.numel() > (2**20 if first.is_cpu else 2**25):
        axis = max((a for a in range(first.ndim) if first.shape[a] > 1), key=first.stride)
        for halves in zip(*(tensor.tensor_split(2, axis) for tensor in tensors)):
            yield from chunks(*halves)
    elif first.numel():
        yield tensors


@dataclass
class _Side:
    """The errors of eager, or of the candidate, on one draw."""

    squares: float = 0.0
    tail: float = 0.0  # the largest error, relative to its element or to a typical one
    largest: float = 0.0  # the largest absolute error
    wrong: int = 0  # integers that differ; misplaced NaN and infinities
    nans: int = 0


@dataclass
class _Draw:
    count: int
    typical: float = 1.0  # the truth's root mean square
    eager: _Side = field(default_factory=_Side)
    candidate: _Side = field(default_factory=_Side)


@dataclass
class Pool:
    """The errors of one output over draws of one scale."""

    name: str
    slack: float
    exact: bool = False
    draws: list[_Draw] = field(default_factory=list)

    def add(
        self,
        truth: torch.Tensor,
        eager: torch.Tensor,
        candidate: torch.Tensor,
        strict: bool = True,
        least: float = 0.0,
    ) -> None:
        """Unless `strict`, the candidate may misplace as many NaN and infinities as eager does.

        Errors are relative to `least` where the truth is smaller than that.
        """
        self.exact = not is_inexact(eager.dtype)
        parts = [as_real(tensor).to(eager.device) for tensor in (truth, eager, candidate)]
        draw = _count(*parts) if self.exact else _measure(parts[0], parts[1], parts[2], least)
        if strict and not self.exact:
            draw.eager.wrong = 0
        self.draws.append(draw)

    def allow(self, truth: torch.Tensor, other: torch.Tensor, least: float = 0.0) -> None:
        """Name another right answer to the last draw. Eager counts as erring at least as much."""
        truth, other = as_real(truth), as_real(other)
        eager, theirs = self.draws[-1].eager, _measure(truth, other, other, least).eager
        eager.squares, eager.tail = max(eager.squares, theirs.squares), max(eager.tail, theirs.tail)

    @property
    def count(self) -> int:
        return sum(draw.count for draw in self.draws)

    @property
    def noisy(self) -> bool:
        """Whether the candidate's error rests on a few elements, and so varies much by chance."""
        sides = [draw.candidate for draw in self.draws]
        if self.exact:
            return sum(side.wrong for side in sides) < _FEW * len(sides)
        return sum(side.squares for side in sides) < _FEW * sum(side.largest**2 for side in sides)

    def errors(self, side: str) -> tuple[float, float, int]:
        """Pooled for "eager" or "candidate": the norm, the tail, and how many are plain wrong."""
        pairs = [(draw, getattr(draw, side)) for draw in self.draws if draw.count]
        wrong = sum(errors.wrong for _, errors in pairs)
        if self.exact or not pairs:
            return wrong / max(self.count, 1), 0.0, wrong
        typical = math.sqrt(sum(draw.typical**2 * draw.count for draw, _ in pairs) / self.count)
        norm = math.sqrt(sum(errors.squares for _, errors in pairs) / self.count) / typical
        # A draw whose result happens to lie near zero must not dominate.
        tails = [errors.tail * min(1.0, draw.typical / typical) for draw, errors in pairs]
        return norm, math.hypot(*tails) / math.sqrt(len(tails)), wrong

    def assess(self) -> tuple[float, str]:
        """The candidate's error as a multiple of its limit, and the same in words."""
        norm, tail, wrong = self.errors("candidate")
        eager_norm, eager_tail, eager_wrong = self.errors("eager")
        if self.exact:
            words = f"is wrong in {wrong} of {self.count} places, and eager in {eager_wrong}"
            return wrong / max(2 * eager_wrong, 0.5), words
        if wrong > eager_wrong:
            return (
                math.inf,
                f"differs from eager in {wrong} places of NaN or infinity{self._nans()}",
            )
        if len(self.draws) >= MOST_DRAWS and self._erratic():
            singles = [Pool(self.name, self.slack, draws=[draw]).assess() for draw in self.draws]
            return sorted(singles)[len(singles) // 2]
        by_norm = _against("an error", norm, eager_norm, self.slack)
        by_tail = _against("a worst element's error", tail, eager_tail, _TAIL_SLACK * self.slack)
        return by_norm if by_norm[0] > 1 or by_tail[0] <= 1 else by_tail

    def _nans(self) -> str:
        """The user may not know that their own program makes some."""
        theirs = sum(draw.eager.nans for draw in self.draws)
        ours = sum(draw.candidate.nans for draw in self.draws)
        return f" (eager itself gives {theirs} NaNs, and the candidate {ours})" if theirs else ""

    def _erratic(self) -> bool:
        """Near a pole eager's own error leaps from draw to draw. One draw then decides any pooled
        figure, and only the median draw says which side is better."""
        tails = [draw.eager.tail for draw in self.draws]
        return max(tails) > 4 * max(statistics.median(tails), self.slack)

    def verdict(self) -> Verdict:
        excess, words = self.assess()
        error, eager_error = self.errors("candidate")[0], self.errors("eager")[0]
        return Verdict(excess <= 1, f"{self.name} {words}", error, eager_error)


def _against(what: str, error: float, eager: float, allowance: float) -> tuple[float, str]:
    limit = 2 * eager + allowance
    words = f"has {what} of {error:.2e}, where eager's is {eager:.2e} and the limit {limit:.2e}"
    return error / limit, words


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def computable(part: torch.Tensor) -> torch.Tensor:
    """PyTorch has little arithmetic on 8-bit floats."""
    return part if part.element_size() > 1 else part.float()


def _finite(part: torch.Tensor) -> torch.Tensor:
    return computable(part).nan_to_num(0.0, 0.0, 0.0)


def _count(truth: torch.Tensor, eager: torch.Tensor, candidate: torch.Tensor) -> _Draw:
    draw = _Draw(eager.numel())
    for true, given, got in chunks(truth, eager, candidate):
        draw.eager.wrong += int((given != true).sum())
        draw.candidate.wrong += int((got != true).sum())
    return draw


def _measure(
    truth: torch.Tensor, eager: torch.Tensor, candidate: torch.Tensor, least: float
) -> _Draw:
    info = torch.finfo(eager.dtype)
    # The truth's masks hold its own dtype's minimum. There, and past overflow, eager stands in.
    largest = min(info.max, 1e30)
    level = mask_level(eager)

    def is_ordinary(*tensors: torch.Tensor) -> bool:
        ends = (end for tensor in tensors for end in value_range(tensor))
        return level == -math.inf and all(abs(end) <= largest for end in ends)

    squares, count, throughout = 0.0, 0, is_ordinary(truth, eager, candidate)
    for true, given in chunks(truth, eager):
        true = computable(true)
        if throughout:
            squares, count = squares + _norm(true) ** 2, count + true.numel()
            continue
        counted = (true.abs() <= largest) & ~(given.float() < level)
        squares += _norm(torch.where(counted, true, 0.0)) ** 2
        count += int(counted.sum())
    # Results near underflow have no relative accuracy, and a GPU may flush them to zero.
    floor = info.tiny if info.tiny > 1e-10 else max(info.tiny / info.eps, 1e-150)
    typical = max(math.sqrt(squares / max(count, 1)), floor, least)
    draw = _Draw(max(count, min(eager.numel(), 1)), typical)

    for parts in chunks(truth, eager, candidate):
        true, given, got = parts[0].double(), computable(parts[1]), computable(parts[2])
        if not (ordinary := throughout or is_ordinary(*parts)):
            given, got = given.double(), got.double()
            kinds = [_kind(part) for part in (true.to(eager.dtype).double(), given, got)]
            draw.eager.wrong += int((kinds[1] != kinds[0]).sum())
            draw.candidate.wrong += int(((kinds[2] != kinds[0]) & (kinds[2] != kinds[1])).sum())
            draw.eager.nans += int(given.isnan().sum())
            draw.candidate.nans += int(got.isnan().sum())
            true = torch.where(true.abs() <= largest, true, given)
        size = true.abs().clamp_(min=draw.typical)
        for side, values in ((draw.eager, given), (draw.candidate, got)):
            error = values - true
            relative = error / size
            if not ordinary:
                relative = _finite(relative)
                error = _finite(error) * ((true >= level) & (size <= largest))
            norms = (error, 2), (error, math.inf), (relative, math.inf)
            norm, most, tail = torch.stack([torch.linalg.vector_norm(*n) for n in norms]).tolist()
            side.squares += min(norm, 1e150) ** 2
            side.largest = max(side.largest, min(most, 1e150))
            side.tail = max(side.tail, tail)
    return draw


def _norm(values: torch.Tensor) -> float:
    return min(torch.linalg.vector_norm(values.double()).item(), 1e150)


def _kind(values: torch.Tensor) -> torch.Tensor:
    """0 for a finite value, 1 for NaN, 2 and 3 for the infinities."""
    return torch.where(values.isfinite(), 0.0, values).nan_to_num_(1.0, 2.0, 3.0)
