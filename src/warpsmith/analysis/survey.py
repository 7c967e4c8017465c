"""One more run of a live program, for what a trace lacks: modules, lines and autograd's graph.

Hooks or a dispatch mode would change what runs, and recording stacks slows the host. So a Python
tracer watches a run of its own, and leaves a mark among the profiler's events whenever the module
or the user's line changes. The timed run's events are matched to these by name, shapes and order.
"""

import collections
import contextlib
import functools
import itertools
import os
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch._C._profiler import _EventType, _RecordFunctionFast, _TensorMetadata
from torch.profiler import ProfilerActivity

from warpsmith.analysis import operands
from warpsmith.analysis.operations import NODE, REGION, Tree
from warpsmith.analysis.paths import Edge, Edges
from warpsmith.analysis.roofline import Note
from warpsmith.analysis.work import Work
from warpsmith.measure import state

_MARK = "warpsmith mark "
_MOST_MARKS = 300_000  # after which long Python loops are no longer followed
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_REGION_FILES = tuple(os.path.join(_PACKAGE, "compiler", f) for f in ("compiled.py", "chunked.py"))
# Nodes through which a weight is still a weight.
_REARRANGING = (
    "TBackward", "TransposeBackward", "PermuteBackward", "ViewBackward", "UnsafeViewBackward",
    "ReshapeAliasBackward", "ExpandBackward", "SqueezeBackward", "UnsqueezeBackward",
    "SliceBackward", "SelectBackward", "SplitBackward", "SplitWithSizesBackward", "CatBackward",
    "ToCopyBackward", "CloneBackward", "AliasBackward", "WeightNormInterfaceBackward",
)  # fmt: skip


@dataclass
class Survey:
    notes: dict[Hashable, list[Note]]  # for each name and shapes, in order
    device: torch.device  # the GPU that most operands were on, if any was


@dataclass(frozen=True)
class _Mark:
    module: str = ""
    source: str = ""
    work: Callable[[], Work] | None = None  # counts that of the region that has just run


def take(step: Callable[[], object], program: Any) -> Survey:
    tracer = _Tracer(program)
    settings: dict[str, Any] = {"record_shapes": True, "profile_memory": True}
    with (
        torch.autograd.set_multithreading_enabled(False),  # or backward would escape the tracer
        torch.profiler.profile(activities=[ProfilerActivity.CPU], **settings) as profile,
        tracer.active(),
    ):
        step()
    results: Any = profile.profiler.kineto_results  # type: ignore[union-attr]
    return _read(results.experimental_event_tree(), list(tracer.marks), tracer.edges)


def match(survey: Survey, tree: Tree) -> dict[int, Note]:
    """The note for each row. Each step of the trace starts again from the survey's first."""
    notes, seen = {}, collections.Counter[Hashable]()
    for row, name in tree.names.items():
        key = _key(name, tree.arguments(row))
        if alike := survey.notes.get(key):
            notes[row] = alike[seen[key] % len(alike)]
            seen[key] += 1
    return notes


def _key(name: str, args: Sequence[Any]) -> Hashable:
    return name, *(it.shape for it in args if isinstance(it, operands.Operand) and it.shape)


class _Tracer:
    def __init__(self, program: Any) -> None:
        self.marks = {_Mark(): 0}
        self.edges: dict[int, Edges] = {}  # by the node's sequence number
        self._stack, self._last, self._count = [_Mark()], _Mark(), 0
        self._regions = 0  # how many are running, one inside another
        owned = state.owned(program)
        self._weights = {id(node) for node in owned.values() if isinstance(node, torch.Tensor)}
        self._modules = {
            id(node): name.rpartition("<")[0]
            for name, node in owned.items()
            if isinstance(node, torch.nn.Module)
        }

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        for method in (_Tracer._enter, _Tracer._follow):  # Dynamo must not compile the tracer
            frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
        before = sys.gettrace()
        sys.settrace(self._enter)
        try:
            yield
        finally:
            sys.settrace(before)

    def _enter(self, frame: FrameType, event: str, value: Any) -> Any:
        code, place = frame.f_code, self._stack[-1]
        if code is _BACKWARD:
            self._read_graph(frame.f_locals["t_outputs"])
            return None
        if code is _MODULE_CALL:
            module = frame.f_locals["self"]
            place = _Mark(self._modules.get(id(module)) or type(module).__name__, place.source)
        elif _is_region(code):
            self._regions += 1
        elif self._regions or self._count > _MOST_MARKS or not _is_users(code.co_filename):
            return None
        frame.f_trace_lines = code is not _MODULE_CALL and not self._regions
        self._stack.append(place)
        self._mark(place)
        return self._follow

    def _follow(self, frame: FrameType, event: str, value: Any) -> Any:
        if event == "line":
            line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
            frame.f_trace_lines = self._count <= _MOST_MARKS
            self._stack[-1] = _Mark(self._stack[-1].module, line * frame.f_trace_lines)
        elif event == "return":
            place = self._stack.pop()
            if _is_region(frame.f_code):
                self._regions -= 1
                if not self._regions and value is not None:
                    from warpsmith.analysis import region_work

                    given = frame.f_locals
                    done, source = region_work.count(given["self"], given["args"], value)
                    self._mark(_Mark(place.module, source or place.source, done))
        self._mark(self._stack[-1])
        return self._follow

    def _mark(self, mark: _Mark) -> None:
        if mark != self._last:
            self._last, self._count = mark, self._count + 1
            with _RecordFunctionFast(f"{_MARK}{self.marks.setdefault(mark, len(self.marks))}"):
                pass

    def _read_graph(self, ends: Sequence[Any]) -> None:
        pending = [end.grad_fn if isinstance(end, torch.Tensor) else end.node for end in ends]
        seen = set()
        while pending:
            if (node := pending.pop()) is None or node in seen or not node.next_functions:
                continue
            seen.add(node)
            self.edges[node._sequence_nr()] = [
                Edge(self._is_weight(after), _elements(after, at)) if after else None
                for after, at in node.next_functions
            ]
            pending += [after for after, _ in node.next_functions]

    def _is_weight(self, node: Any, depth: int = 0) -> bool:
        if (leaf := getattr(node, "variable", None)) is not None:
            return isinstance(leaf, torch.nn.Parameter) or id(leaf) in self._weights
        if depth > 16 or not node.name().startswith(_REARRANGING):
            return False
        return all(after and self._is_weight(after, depth + 1) for after, _ in node.next_functions)


def _elements(node: Any, at: int) -> int:
    try:
        return torch.Size(node._input_metadata[at].shape).numel()
    except (RuntimeError, IndexError, TypeError):  # a nested tensor has no plain shape
        return -1


def _is_region(code: CodeType) -> bool:
    return code.co_name == "__call__" and code.co_filename in _REGION_FILES


@functools.cache
def _is_users(file: str) -> bool:
    """Libraries of models count as the user's; PyTorch, Python and generated code do not."""
    if file.startswith(_PACKAGE):
        built_in = file.startswith(os.path.join(_PACKAGE, "programs"))
        return built_in and os.path.basename(file) != "files.py"  # which only wraps an export
    if file.startswith(("<frozen", "<eval_with_key", os.path.dirname(torch.__file__) + os.sep)):
        return False
    if "-packages" in file:
        return file.partition("-packages")[2].split(os.sep)[1] not in ("triton", "numpy", "sympy")
    return "torchinductor" not in file and not file.startswith(sysconfig.get_path("stdlib"))


def _read(roots: Sequence[Any], marks: list[_Mark], edges: dict[int, Edges]) -> Survey:
    notes: dict[Hashable, list[Note]] = collections.defaultdict(list)
    gpus: collections.Counter[torch.device] = collections.Counter()
    forward: dict[int, _Mark] = {}  # where each autograd node was made
    now, tf32 = _Mark(), torch._C._get_fp32_precision_getter
    # Each event comes with the notes of those around it, and the place of its autograd node.
    pending: list[tuple[Any, tuple[tuple[str, Note], ...], _Mark | None]]
    pending = [(root, (), None) for root in sorted(roots, key=lambda it: -it.start_time_ns)]
    while pending:
        event, around, node = pending.pop()
        if event.tag == _EventType.Allocation:
            for _, note in around:
                note.made = (note.made or 0) + event.extra_fields.alloc_size
        elif event.tag == _EventType.TorchOp and event.name.startswith(_MARK):
            now = marks[int(event.name.removeprefix(_MARK))]
            for name, note in around:
                if now.work and name.startswith(REGION):
                    note.work, note.source = now.work(), now.source
        elif event.tag == _EventType.TorchOp:
            name, fields = event.name, event.extra_fields
            if is_node := name.startswith(NODE):
                node = forward.get(fields.sequence_number, _Mark())
            elif fields.sequence_number >= 0 and not (around and around[-1][0].startswith(NODE)):
                forward[fields.sequence_number] = node or now
            place, inputs = node or now, [_operand(it) for it in fields.inputs]
            note = Note(place.module, place.source, 0, inputs)
            note.edges = edges.get(fields.sequence_number) if is_node else None
            setting = "conv" if "convolution" in name else "rnn" if "_rnn" in name else "matmul"
            note.tf32 = tf32("cuda", setting) == "tf32"
            notes[_key(name, inputs)].append(note)
            gpus.update(it.device for it in fields.inputs if _is_on_gpu(it))
            pending += [(it, (*around, (name, note)), node) for it in reversed(event.children)]
    device = max(gpus, key=gpus.__getitem__, default=None)
    for note in () if device else itertools.chain(*notes.values()):
        note.tf32 = False
    return Survey(notes, device or torch.device("cpu"))


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, _TensorMetadata) and value.device.type == "cuda"


def _operand(value: Any) -> Any:
    if isinstance(value, list):
        return [_operand(item) for item in value]
    if not isinstance(value, _TensorMetadata):
        return None
    dtype = str(value.dtype).removeprefix("torch.")
    if dtype not in operands.DTYPES:
        return None
    return operands.Operand(tuple(value.sizes), dtype, tuple(value.strides) or None, value.impl_ptr)
