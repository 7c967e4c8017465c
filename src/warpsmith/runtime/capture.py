"""Capturing PyTorch's work as a CUDA graph, in a way that a failure does not outlive."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from warpsmith.base import footprint
from warpsmith.base.driver import bindings
from warpsmith.base.errors import Unsupported, first_line
from warpsmith.base.modes import vendor_modes
from warpsmith.measure.timing import no_collection

_MEMORY_SHARE = 0.25
_one_at_a_time = threading.Lock()


class Capture(NamedTuple):
    graph: Any  # PyTorch's, which owns the memory that the work allocated
    result: Any
    bytes: int
    stream: Any = None


def most_bytes(device: torch.device) -> float:
    """For the graphs of one loop, or of one optimized module."""
    return _MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory


def modes(device: torch.device) -> tuple[Any, ...]:
    """The settings that choose which kernels a call runs."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.get_default_dtype(),
        vendor_modes(),
        footprint.current,
    )


def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def is_capturing() -> bool:
    return torch._C._cuda_isCurrentStreamCapturing()


def on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


def executable(captured: Capture) -> Callable[[], None]:
    """A function that replays it on the current stream, and keeps its memory."""
    captured.graph.instantiate()
    return lambda graph=captured.graph: graph.replay()  # type: ignore[misc]


def capture(
    work: Callable[[], Any], device: torch.device, beside: Capture | None = None
) -> Capture:
    """Record `work`, which has run before, without running it. Unsupported says why not.

    It may reuse what the capture `beside` has freed, and must then be replayed after that one.
    """
    # Collecting an old graph in the middle of a capture would spoil it.
    with _one_at_a_time, on(device), no_collection(), _own_workspaces():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # nothing can be given back once the capture has begun
        before, stream = torch.cuda.memory_reserved(), beside.stream if beside else None
        stream = stream or torch.cuda.Stream()  # a freed block serves its own stream only
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        try:
            with torch.cuda.stream(stream):
                result = _recorded(work, graph, stream.cuda_stream, beside and beside.graph.pool())
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(
                f"it cannot be captured ({first_line(error)}); "
                "often it reads a value on the host, or has a shape that depends on values"
            ) from None
        torch.cuda.current_stream().wait_stream(stream)
        return Capture(graph, result, max(0, torch.cuda.memory_reserved() - before), stream)


@contextlib.contextmanager
def _own_workspaces() -> Iterator[None]:
    """cuBLAS's scratch memory has to belong to the graph: PyTorch frees its own on request."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def _recorded(work: Callable[[], Any], graph: Any, stream: int, pool: Any) -> Any:
    with torch.inference_mode(False):  # it makes tensors that all later captures write to
        graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        result = work()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # the first error is the one that explains
            _end(graph, stream)
        raise
    _end(graph, stream)
    return result


def _end(graph: Any, stream: int) -> None:
    """If ending fails, PyTorch's allocators and generator believe that they are still capturing,
    and the next random number raises. Ending an empty capture in its place puts them right."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        try:
            graph.capture_end()
        except RuntimeError:
            driver = bindings("driver")
            mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            driver.cuStreamBeginCapture(stream, mode)
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            if driver.cuStreamIsCapturing(stream)[1]:  # this PyTorch had tidied up already
                driver.cuStreamEndCapture(stream)
            raise
