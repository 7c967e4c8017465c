"""What an event's name says about it. Every pattern that diagnosis rests on is here."""

import re
from collections.abc import Callable

import numpy as np

from warpsmith.analysis.spans import Nest, outermost
from warpsmith.analysis.trace.events import Kind, Trace
from warpsmith.report.profile import Bound

SHORT_KERNEL_US = 5.0  # about what it costs to start and end one
SHORT_OPERATOR_US = 20.0  # on a CPU, where the dispatcher and the profiler take most of that

LAUNCH = re.compile(r"^(cu|cuda|hip)\w*Launch(?!Host)").match
GRAPH_LAUNCH = re.compile(r"^(cu|cuda|hip)GraphLaunch").match
# Calls that return only when the device has caught up.
BLOCKING = re.compile(
    r"^(cu|cuda|hip)(\w*Synchronize|Memcpy(2D|3D|DtoH|WithStream)?|Free(Host)?|MemFree)(_\w+)?$"
).match
READ_BACK = re.compile(r"^aten::(item|_local_scalar_dense|is_nonzero)$").match
UPLOAD = re.compile(r"HtoD|Host -> Device|HostToDevice").search
DOWNLOAD = re.compile(r"DtoH|Device -> Host|DeviceToHost").search
HOST_COLLECTIVE = re.compile(r"^(gloo|mpi|ucc):(?!:)").match
HOST_MESSAGE = re.compile(r"^(gloo|mpi|ucc):(send|recv)").match
ALLOCATION = re.compile(r"^(cu|cuda|hip)\w*(Malloc|Alloc|MemCreate|MemMap)").match
COMPILATION = re.compile(r"dynamo_timed|Module ?Load|Library ?Load|Lazy Function|autotun").search
PROFILER = re.compile(r"Activity Buffer Request|Buffer Flush|Instrumentation").search
ATEN = re.compile(r"^aten::").match
DISPATCH = re.compile(r"^(aten::|autograd::engine::)").match
# Of all operator events, those that are work themselves, rather than wrappers or old annotations.
WORK = re.compile(r"^(?!autograd::|torch::autograd|_?c10d)\w+::|cpp_fused|Compiled Region").search
STEP = re.compile(r"^ProfilerStep#").match

_DATA_WORDS = re.compile(
    r"data.?load|data.?pipe|(load|get|next|fetch).?(data|batch)(?![a-z])|tokeni[sz]|collate",
    re.IGNORECASE,
).search
_DATA_FILES = re.compile(
    r"torch/utils/data/|torchdata/|tokenization_utils|tiktoken/|sentencepiece/|"
    r"(^|/)datasets/(arrow|iterable)_dataset|webdataset/"
).search
_FRAME = re.compile(r"(.*)\(\d+\): (.*)", re.DOTALL).fullmatch
_LIBRARY_FILE = re.compile(r"(^|/)(torch|warpsmith|nn/modules)/|^<|contextlib").search

# The first that matches: the names of some helpers of products have "gemm" or "conv" in them too.
_KERNELS: tuple[tuple[Bound, re.Pattern[str]], ...] = (
    ("memory", re.compile(r"elementwise|triton_(poi|red|per)_|gemv|splitKreduce|nchw\w*Kernel")),
    (
        "compute",
        re.compile(
            r"(?<!fb)gemm|nvjet|xmma|cutlass|^Cijk_|triton_tem_|flash|fmha|sdpa|[wd]grad|convolve"
        ),
    ),
    (
        "memory",
        re.compile(
            r"reduce|soft_?max|norm|bn_|copy|index|gather|scatter|embedding|pool|multi_tensor|"
            r"dropout|transpose|sort|scan|depthwise|nhwcTo",
            re.IGNORECASE,
        ),
    ),
)


_OPERATORS: tuple[tuple[Bound, re.Pattern[str]], ...] = (
    (
        "compute",
        re.compile(r"mm$|::(matmul|linear|einsum)$|conv(\dd|olution|_transpose)|attention"),
    ),
    (
        "memory",
        re.compile(
            r"::(add|sub|mul|div|neg|relu|clamp|where|masked_fill|fill|zero|cat|stack|to|clone|"
            r"contiguous|sum|mean|a?max|a?min)_?$|copy|norm$|softmax|index|gather|embedding"
        ),
    ),
)


def usual_bound(name: str) -> Bound:
    """What bounds most kernels, or operators on a CPU, of this kind."""
    kinds = _OPERATORS if ATEN(name) else _KERNELS
    return next((bound for bound, pattern in kinds if pattern.search(name)), "unknown")


def is_data(name: str) -> bool:
    """Of a frame, only the function and known libraries count: any script may be so named."""
    if frame := _FRAME(name):
        return bool(_DATA_FILES(frame[1].replace("\\", "/")) or _DATA_WORDS(frame[2]))
    return bool(_DATA_WORDS(name))


def is_users_frame(name: str) -> bool:
    frame = _FRAME(name)
    return bool(frame and not _LIBRARY_FILE(frame[1].replace("\\", "/")))


def kernel_launches(trace: Trace) -> np.ndarray:
    """A mask of the calls that launched kernels: known by name, or by the kernels they own."""
    owners = trace.launches(np.flatnonzero(trace.of(Kind.KERNEL, Kind.COLLECTIVE)))
    return trace.of(Kind.CALL) & trace.named(LAUNCH) | trace.mask(owners)


def host_collectives(trace: Trace) -> np.ndarray:
    return trace.of(Kind.ANNOTATION, Kind.OPERATOR) & trace.named(HOST_COLLECTIVE)


def crossing_copies(trace: Trace) -> np.ndarray:
    """A mask of the copies between host and device."""
    return trace.of(Kind.COPY) & (trace.named(UPLOAD) | trace.named(DOWNLOAD))


def pageable_copies(trace: Trace, test: Callable[[str], object]) -> np.ndarray:
    """A mask of the calls that made such copies with pageable memory, which holds the host up."""
    copies = trace.of(Kind.COPY) & trace.named(lambda name: test(name) and "Pinned" not in name)
    return trace.mask(trace.launches(np.flatnonzero(copies)))


def working_operators(trace: Trace) -> np.ndarray:
    """A mask of the outermost operators, but for those that load data or communicate."""
    mask = trace.of(Kind.OPERATOR) & ~trace.named(is_data) & ~host_collectives(trace)
    work = mask & trace.named(WORK)
    mask = outermost(trace, work if work.any() else mask)
    rows = np.flatnonzero(mask)
    return trace.mask(rows[Nest(trace, loading(trace, mask)).enclosing(rows) < 0])


def loading(trace: Trace, work: np.ndarray) -> np.ndarray:
    """A mask of data loading and tokenising on the threads that issue `work`.

    A thread that only loads does so all the time, and holds nobody up until one of those waits.
    A range with most of the work inside it is the training loop, whatever it is called.
    """
    mask = trace.of(Kind.ANNOTATION, Kind.OPERATOR, Kind.PYTHON) & trace.named(is_data)
    if work.any():
        mask &= np.isin(trace.lane, np.unique(trace.lane[work]))
        rows, starts = np.flatnonzero(mask), trace.start[work]
        inside = np.searchsorted(starts, trace.end[rows])
        inside -= np.searchsorted(starts, trace.start[rows])
        mask[rows[2 * inside > len(starts)]] = False
    return mask
