"""`profile` for a Keras model: its step as a graph, under TensorFlow's profiler."""

import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
import torch
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from warpsmith.analysis import ceilings, cores, counted, live, roofline
from warpsmith.analysis.diagnose import diagnose
from warpsmith.analysis.spans import Spans
from warpsmith.analysis.trace import files
from warpsmith.analysis.trace.events import Kind
from warpsmith.base.errors import InputError
from warpsmith.frameworks.tensorflow import example as examples
from warpsmith.frameworks.tensorflow import work
from warpsmith.frameworks.tensorflow.census import Census, Node, moved
from warpsmith.frameworks.tensorflow.example import Example
from warpsmith.frameworks.tensorflow.optimized import original
from warpsmith.measure.timing import time_once
from warpsmith.report.profile import Finding, OperationRecord, Pass, ProfileReport

_HOST = torch.device("cpu")
_OPERATION = re.compile(r"([\w./>-]+):(_?[A-Z]\w*)")  # as in "model/dense/MatMul:MatMul"
_BACKWARD = "gradient_tape/"
# What TensorFlow adds to the name of an operation that it rewrites.
_REWRITTEN = re.compile(r"ArithmeticOptimizer/FoldTransposeIntoMatMul_|/unary_ops_composition$")
_MERGED = re.compile("Fused|With|Composition")  # in the type of what stands for several
# Where the usual words are about PyTorch.
_REMEDIES = {
    "host": "TensorFlow's executor takes time for each operation, and Python for each step. Use a "
    "larger batch, steps_per_execution in compile(), or warpsmith.optimize, which tries XLA.",
    "launches": "Do more in each operation: use a larger batch, or warpsmith.optimize, which "
    "tries fusing them with XLA.",
    "compute": "Do less arithmetic, or do it in a narrower dtype: on a GPU, set Keras' dtype "
    "policy to mixed_bfloat16, and keep sizes to multiples of 64.",
}


@dataclasses.dataclass(frozen=True)
class _Event:
    node: str
    type: str  # as it ran, which may be a fusion of several
    lane: str
    start_us: float
    duration_us: float
    kernel: str | None  # on a GPU


def profile(
    model: Any,
    inputs: Any = (),
    training: bool = False,
    steps: int | None = None,
    save: str | os.PathLike[str] | None = None,
) -> ProfileReport:
    path = live.checked_options(steps, save)
    example = Example(original(model), inputs, training)
    example.require_to_run()
    traced = example.trace(example.function(), example.tensors)
    report = ProfileReport(example.name)
    report.notes.append("The step ran as a graph without XLA, whose kernels would hide the layers.")
    with tempfile.TemporaryDirectory(prefix="warpsmith-") as folder:
        with example.preserved(traced.variables):
            step = examples.finishing(lambda: traced(example.tensors, None))
            events = _record(report, step, steps, folder)
        if not events:
            raise InputError(f"{example.name} ran no operation of TensorFlow's")
        exported = Path(folder, "trace.json")
        exported.write_text(json.dumps({"traceEvents": list(map(_as_chrome, events))}))
        trace = files.read(exported)
        # Operations that run side by side share the cores, so they share the time too.
        busy = Spans.of(trace, trace.of(Kind.KERNEL, Kind.OPERATOR)).total
        scale = busy / (sum(event.duration_us for event in events) or 1.0)
        tallied = _tally(events, Census(traced), example, scale, report.steps or 1)
        _judge(report, tallied, on_gpu=events[0].kernel is not None)
        if path:
            counted.save(exported, report, path)
    trace.source = str(path or report.program)
    diagnose(report, [trace])
    report.findings = list(map(_reworded, report.findings))
    return report


def _record(
    report: ProfileReport, step: Callable[[], object], steps: int | None, folder: str
) -> list[_Event]:
    step()  # optimises the graph
    seconds = time_once(step, _HOST)[1] / 1e3
    report.steps = count = steps or live.usual_steps(seconds)

    def run() -> None:
        for _ in range(count):
            step()

    report.step_us = 1e3 * time_once(run, _HOST)[1] / count
    try:
        tf.profiler.experimental.start(folder)
    except tf.errors.AlreadyExistsError:
        raise InputError("TensorFlow's profiler is running already: stop it first") from None
    try:
        with cores.watch() as report.cores:
            time_once(run, _HOST)
    finally:
        tf.profiler.experimental.stop()
    report.cores.waiting_share = None  # Python's thread only waits for the executor's
    space = xplane_pb2.XSpace()
    for file in Path(folder).rglob("*.xplane.pb"):
        space.MergeFromString(file.read_bytes())
    events = [event for plane in space.planes for event in _events(plane)]
    return [event for event in events if event.kernel] or events


def _events(plane: Any) -> Iterator[_Event]:
    """A host's event has the operation's name. A GPU's has the kernel's, and the other beside."""
    on_gpu = plane.name.startswith("/device:GPU")
    names = {key: stat.name for key, stat in plane.stat_metadata.items()}
    for line in plane.lines:
        for event in line.events if not on_gpu or line.name.startswith("Stream") else ():
            name = label = plane.event_metadata[event.metadata_id].name
            for stat in event.stats if on_gpu else ():
                if names.get(stat.metadata_id) == "tf_op":
                    label = stat.str_value or names.get(stat.ref_value, "")
            found = _OPERATION.fullmatch(label)
            if found or on_gpu:
                node, kind = found.groups() if found else ("", name)
                start = line.timestamp_ns / 1e3 + event.offset_ps / 1e6
                kernel = name if on_gpu else None
                yield _Event(node, kind, line.name, start, event.duration_ps / 1e6, kernel)


def _as_chrome(event: _Event) -> dict[str, Any]:
    return {
        "ph": "X", "cat": "kernel" if event.kernel else "cpu_op", "pid": 0, "tid": event.lane,
        "name": event.kernel or event.type, "ts": event.start_us, "dur": event.duration_us,
        "args": {"node": event.node},
    }  # fmt: skip


def _tally(
    events: list[_Event], census: Census, example: Example, scale: float, steps: int
) -> list[roofline.Counted]:
    """A row for each operation of the graph, with those that were fused into it."""
    by_name = {node.name: node for node in census.nodes}
    makers = {value.buffer: node for node in census.nodes for value in node.outputs}
    groups: dict[tuple[str, str], list[_Event]] = {}
    for event in events:
        groups.setdefault((event.node, event.type), []).append(event)
    nodes = {name: _named(name, by_name) for name, _ in groups}
    ran, paths = set(nodes.values()), _paths(census)
    layers = {layer.name for layer in example.layers} - {example.name}

    def absorbed(node: Node) -> list[Node]:
        before = (makers.get(value.buffer) for value in node.inputs)
        silent = [it for it in before if it and it not in ran and it.launches]
        ran.update(silent)
        return [*(part for it in silent for part in absorbed(it)), node]

    rows: dict[object, roofline.Counted] = {}
    for (name, kind), own in groups.items():
        layer = _layer(name, example.name, layers)
        row = OperationRecord(re.sub("^_(Mkl)?(Native)?", "", kind), module=layer, calls=0)
        row.path = "backward" if _BACKWARD in name else "forward"
        calls, unit = max(round(len(own) / steps), 1), "float32"
        if node := nodes[name]:
            parts = absorbed(node) if _MERGED.search(kind) else [node]
            main = max(parts, key=lambda part: part.flops or 0)
            calls = node.times if own[0].kernel else calls  # one may launch several kernels
            row.path, row.dtype, unit = paths.get(main, row.path), main.dtype, _unit(main, own[0])
            row.shapes = ", ".join(str(list(value.shape)) for value in main.inputs if value.shape)
            row.bytes = calls * moved(parts, node.outputs) * node.launches
            if main.flops is not None or not node.launches:
                row.flops = calls * sum(part.flops or 0 for part in parts)
        elif work.FAMILY.get(kind) == "view" or kind in ("Const", "_Arg", "_Retval", "NoOp"):
            row.bytes = row.flops = 0
        key = (row.name, row.path, row.module, row.shapes, row.dtype, row.flops is None)
        total = rows.setdefault(key, roofline.Counted(row, unit)).record
        if total is not row and row.bytes is not None:
            total.bytes = (total.bytes or 0) + row.bytes
            total.flops = None if row.flops is None else (total.flops or 0) + row.flops
        total.calls += calls
        total.time_us += scale * sum(event.duration_us for event in own) / steps
        total.kernels = list(dict.fromkeys([*total.kernels, *(e.kernel for e in own if e.kernel)]))
    return sorted(rows.values(), key=lambda it: -it.record.time_us)


def _named(name: str, nodes: dict[str, Node]) -> Node | None:
    """Inlining a loop's body or a function puts more scopes before a name."""
    parts = _REWRITTEN.sub("", name).split("/")
    ends = ("/".join(parts[at:]) for at in range(max(len(parts) - 1, 1)))
    return next((nodes[end] for end in ends if end in nodes), None)


def _layer(name: str, model: str, layers: set[str]) -> str:
    """A scope is numbered when it is entered again. In older Keras every one is."""
    scopes = name.split("/")[:-1]
    numbered = f"{model}_1" in scopes and f"{model}_1" not in layers
    own = (re.sub(r"_\d+$", "", it) if numbered or it not in layers else it for it in scopes)
    return "/".join(dict.fromkeys(it for it in own if it in layers))


def _paths(census: Census) -> dict[Node, Pass]:
    """A backward product is for weights if it reads none, and no later product needs it."""
    varying = {value.buffer for value in census.inputs}
    for node in census.nodes:
        if any(value.buffer in varying for value in node.inputs):
            varying |= {value.buffer for value in node.outputs}
    wanted, paths = set(), dict[Node, Pass]()
    for node in reversed([node for node in census.nodes if _BACKWARD in node.name]):
        onward = any(value.buffer in wanted for value in node.outputs)
        if onward or node.family in work.MATRIX:
            wanted |= {value.buffer for value in node.inputs}
        if node.family == "product" and node.times == 1:
            onward |= any(value.buffer not in varying for value in node.inputs)
            paths[node] = "input gradient" if onward else "weight gradient"
        elif "Backprop" in node.type:
            paths[node] = "weight gradient" if "Filter" in node.type else "input gradient"
    return paths


def _unit(node: Node, event: _Event) -> str:
    tf32 = event.kernel and tf.config.experimental.tensor_float_32_execution_enabled()
    return roofline.unit_of(node.dtype, node.family in work.MATRIX, bool(tf32))


def _judge(report: ProfileReport, tallied: list[roofline.Counted], on_gpu: bool) -> None:
    if on_gpu and not torch.cuda.is_available():
        report.notes.append("Operations have no bounds: PyTorch measures those, and sees no GPU.")
    else:
        device = torch.device("cuda") if on_gpu else _HOST
        report.ceilings = ceilings.under(device, tallied)
    report.device = report.ceilings.device if report.ceilings else examples.gpu()
    roofline.attach(report, tallied)


def _reworded(finding: Finding) -> Finding:
    summary = finding.summary.replace("PyTorch's operators", "TensorFlow's operations")
    if finding.cause not in _REMEDIES:
        return finding
    feature = None if finding.cause == "compute" else "optimize"
    return dataclasses.replace(
        finding, summary=summary, remedy=_REMEDIES[finding.cause], feature=feature
    )
