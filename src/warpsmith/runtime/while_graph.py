"""A CUDA graph that repeats a captured step: enter -> WHILE { the step -> repeat }."""

import functools
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from warpsmith.base import nvrtc
from warpsmith.base.driver import (
    DriverError,
    Prepared,
    bindings,
    checked,
    primary_context,
    selected,
)
from warpsmith.base.errors import Unsupported
from warpsmith.runtime import capture

SOURCE = Path(__file__).with_name("loops.cu")
THREADS = 256
_MOVE_BYTES = 16 * 1024  # for one block
_OLDEST_DRIVER = 12040

# From the state's tensors to the next ones and the condition on those. Each new tensor has its old
# one's layout, and is either that very memory or apart from all the old ones.
Body = Callable[[list[torch.Tensor]], tuple[list[torch.Tensor], torch.Tensor]]


def build(arch: str) -> nvrtc.Binary:
    return nvrtc.build(SOURCE.read_text(), arch, name=SOURCE.name, defines={"THREADS": THREADS})


@functools.cache
def _kernels(index: int) -> nvrtc.Binary:
    return build(nvrtc.architecture(index))


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why no loop can stay on this device, whatever its step."""
    if device.type != "cuda" or torch.version.hip:
        return f"the state is on {device}, which is not an NVIDIA GPU"
    try:
        nvrtc.version()
        version = checked(bindings("driver").cuDriverGetVersion(), "asking the driver's version")
    except (Unsupported, DriverError) as error:
        return str(error)
    if version < _OLDEST_DRIVER:
        found = f"{version // 1000}.{version % 1000 // 10}"
        return f"the driver is for CUDA {found}, and loops in graphs need 12.4"
    return None


class WhileGraph:
    """Steps `tensors`, which it keeps, in place. Use it on the stream that they were made on.

    Raises Unsupported, with the tensors unchanged, if PyTorch or the driver refuses the body.
    """

    def __init__(self, body: Body, tensors: list[torch.Tensor]) -> None:
        self.tensors, self._device = tensors, tensors[0].device
        self._capture = capture.capture(lambda: body(tensors), self._device)
        self.bytes = self._capture.bytes + sum(tensor.nbytes for tensor in tensors)
        self._limit = 0
        self._count = torch.zeros(2, dtype=torch.int64, device=self._device)
        self._done = torch.zeros((), dtype=torch.bool, device=self._device)
        moves = _moves(tensors, self._capture.result[0])
        self._moves = torch.tensor(moves, dtype=torch.int64, device=self._device)
        driver = bindings("driver")
        try:
            with selected(self._device.index):
                graph = checked(driver.cuGraphCreate(0), "making a graph")
                weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False
                self._fill(graph)
                made = driver.cuGraphInstantiate(graph, 0)
                self._executable = checked(made, "instantiating the loop")
        except (DriverError, nvrtc.CompileError) as error:
            raise Unsupported(
                f"the driver refused the loop ({error}); its body may hold only copies on the "
                "GPU and kernels that launch no others"
            ) from None
        # The driver lets a launch that is under way finish first.
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def run(self, done: torch.Tensor, limit: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Queue the loop, given the condition at its start. Returns views of the steps taken and
        of the last condition, which the next run overwrites."""
        if limit != self._limit:
            self._count.fill_(limit)
            self._limit = limit
        self._done.copy_(done)
        with selected(self._device.index):
            stream = capture.current_stream(self._device)
            checked(bindings("driver").cuGraphLaunch(self._executable, stream), "launching a loop")
        return self._count[0], self._done

    def _fill(self, graph: Any) -> None:
        driver, context = bindings("driver"), primary_context(self._device.index)
        made = driver.cuGraphConditionalHandleCreate(graph, context, 0, 0)
        handle = checked(made, "making a condition")
        common = [int(handle), self._count.data_ptr(), self._done.data_ptr()]
        enter = self._add_kernel(graph, [], "enter", 1, 1, common)

        loop = driver.CUgraphNodeParams()
        loop.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        loop.conditional.handle = handle
        loop.conditional.type = driver.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
        loop.conditional.size = 1
        loop.conditional.ctx = context
        checked(_add_node(graph, enter, loop), "adding a loop to a graph")
        body = loop.conditional.phGraph_out[0]

        step, before = driver.CUgraph(self._capture.graph.raw_cuda_graph()), []
        if checked(driver.cuGraphGetNodes(step, 0), "counting the step's nodes"):
            added = driver.cuGraphAddChildGraphNode(body, None, 0, step)
            before.append(checked(added, "adding the step to the loop"))
        arguments = [*common, self._capture.result[1].data_ptr(), self._moves.data_ptr()]
        self._add_kernel(body, before, "repeat", len(self._moves), THREADS, arguments)

    def _add_kernel(
        self, graph: Any, after: list[Any], name: str, blocks: int, threads: int, words: list[int]
    ) -> Any:
        driver, index = bindings("driver"), self._device.index
        signed = [word - 2**64 * (word >= 2**63) for word in words]  # a handle may use every bit
        launch = Prepared(_kernels(index).kernel(name), index, blocks, threads, signed)
        node = driver.CUDA_KERNEL_NODE_PARAMS()
        node.func = launch.function
        node.gridDimX, node.gridDimY, node.gridDimZ = launch.extents[:3]
        node.blockDimX, node.blockDimY, node.blockDimZ = launch.extents[3:]
        node.kernelParams = launch.block.pointers  # the driver copies what they point to
        added = driver.cuGraphAddKernelNode(graph, after or None, len(after), node)
        return checked(added, f"adding the kernel {name} to a graph")


def _add_node(graph: Any, after: Any, parameters: Any) -> Any:
    """CUDA 13 gave the plain name to the version that takes data for the edges."""
    driver = bindings("driver")
    add = getattr(driver, "cuGraphAddNode_v2", driver.cuGraphAddNode)
    return add(graph, [after], None, 1, parameters)


def _moves(old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> list[tuple[int, int, int]]:
    """Where to, where from and how many bytes, for each block of `repeat`."""
    moves = [
        (to.data_ptr() + at, source.data_ptr() + at, min(_MOVE_BYTES, to.nbytes - at))
        for to, source in zip(old, new, strict=True)
        if to.data_ptr() != source.data_ptr()
        for at in range(0, to.nbytes, _MOVE_BYTES)
    ]
    return moves or [(0, 0, 0)]
