"""What a device can reach: measured once, with PyTorch's own kernels, and then cached."""

import contextlib
import functools
import math
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch

from warpsmith.analysis import cores
from warpsmith.analysis.roofline import Counted
from warpsmith.base import cache
from warpsmith.measure import memory, state
from warpsmith.measure.timing import time_interleaved
from warpsmith.report.profile import Ceilings

_KIND, _VERSION = "ceilings", "1"
_UNITS = ("float64", "float32", "tf32", "bfloat16", "float16")
_SECONDS = 0.15  # of timing, for one figure
_PRODUCT_MS = 10.0  # a product grows until it takes this long
_FAR_ABOVE = 4  # times a ceiling: more than a better algorithm explains
_STREAM_BYTES = {"cuda": 2**30, "cpu": 2**27}  # of one buffer, so that two exceed the caches
_LARGEST_SIDE = {"cuda": 8192, "cpu": 2048}
_Best = Callable[[float, float], float]
_repeated: set[str] = set()  # once in a process will do: a count of work may be too high instead


def under(device: torch.device, tallied: Sequence[Counted]) -> Ceilings:
    """Those that these rows need. Where a row is far above one, a busy machine may have set it."""
    units = {row.unit for row in tallied}
    found = measure(device, units)
    for row in tallied:
        record, rate = row.record, found.flops_per_second.get(row.unit, math.inf)
        done = 0 if record.flops_at_most else record.flops or 0
        if record.time_us and 1e6 * done / record.time_us > _FAR_ABOVE * rate:
            return measure(device, units, again=True)
    return found


def measure(
    device: torch.device, units: Iterable[str] = ("float32",), again: bool = False
) -> Ceilings:
    """`units` are dtypes or "tf32". One whose products PyTorch cannot time here is left out."""
    name = device_name(device)
    identity = [_VERSION, name, str(torch.__version__)]
    if device.type == "cpu":
        identity += [str(torch.get_num_threads()), str(cores.available().available)]

    def cached(figure: str, how: Callable[[torch.device], float], best: _Best = max) -> float:
        key = cache.digest(*identity, figure)
        with cache.lock(_KIND, key):
            if (value := cache.read(_KIND, key)) is None or (again and key not in _repeated):
                with state.random_state_kept(), torch.no_grad(), torch._C._DisableAutocast():
                    new = how(device)
                if value is not None:
                    _repeated.add(key)
                value = new if value is None else best(value, new)
                memory.release()
                cache.write(_KIND, key, value)
        return float(value)

    wanted = {"float32", *units}
    rates = {it: cached(it, functools.partial(_arithmetic, it)) for it in _UNITS if it in wanted}
    launch = cached("launch", _launch, min)
    queued = functools.partial(_launch, queued=True)
    kernel = cached("kernel", queued, min) if _is_gpu(device) else None
    return Ceilings(name, cached("bandwidth", _bandwidth), rates, launch, kernel)


def device_name(device: torch.device) -> str:
    if _is_gpu(device):
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine() or "CPU"


def best_ms(call: Callable[[], object], device: torch.device, queued: bool = False) -> float:
    """The best round, since a ceiling is what the device does when nothing disturbs it."""
    timing = time_interleaved(
        {"": call}, device, seconds=_SECONDS, device_only=queued, memory=False
    )[""]
    return min(timing.samples, default=math.inf)


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written, a second, in the fastest of three plain patterns."""
    size = _STREAM_BYTES[device.type]
    if _is_gpu(device):
        memory.release()
        size = min(size, torch.cuda.mem_get_info(device)[0] // 4)
    x, y = torch.empty(2, size // 4096 * 1024, dtype=torch.float32, device=device)
    x.view(-1, 1024).copy_(torch.rand(1024, device=device))
    patterns = (lambda: y.copy_(x), 2), (lambda: y.add_(x), 3), (y.neg_, 2)
    return max(1e3 * passes * x.nbytes / best_ms(call, device) for call, passes in patterns)


def _arithmetic(unit: str, device: torch.device) -> float:
    """Of a square product on random numbers: zeros draw less power, and so run faster."""
    dtype = torch.float32 if unit == "tf32" else getattr(torch, unit)
    side, best, ms = _LARGEST_SIDE[device.type] // 8, 0.0, 0.0
    while side <= _LARGEST_SIDE[device.type] and ms < _PRODUCT_MS:
        try:
            a, b, out = torch.randn(3, side, side, dtype=dtype, device=device)
        except RuntimeError as error:
            if best and memory.is_out_of_memory(error):
                break
            raise
        with _precision(unit):
            call = functools.partial(torch.mm, a, b.T, out=out)
            ms = best_ms(call, device, queued=_is_gpu(device))
        side, best = 2 * side, max(best, 2e3 * side**3 / ms)
    return best


def _launch(device: torch.device, queued: bool = False) -> float:
    """Microseconds for an operation on one number; `queued` leaves out the host's share."""
    x = torch.ones(1, device=device)
    return 1e3 * best_ms(lambda: x + x, device, queued)


@contextlib.contextmanager
def _precision(unit: str) -> Iterator[None]:
    """PyTorch has an older setting and newer ones, and a product fails where they disagree."""
    backends = ("cuda", "mkldnn")
    newer = [torch._C._get_fp32_precision_getter(backend, "matmul") for backend in backends]
    older = "highest"
    with contextlib.suppress(RuntimeError):  # raised if the user set only the newer ones
        older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if unit == "tf32" else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, precision in zip(backends, newer):
            torch._C._set_fp32_precision_setter(backend, "matmul", precision)
