"""Stands in for PyTorch's capture and the driver's graphs, so that a loop's graph runs on a CPU.

The driver reads the real parameter structs as CUDA would, and runs the source of loops.cu.
"""

import contextlib
import ctypes
import struct
import types

from recording_driver import Recorder
from runtime import launch_on_cpu
from runtime.capture_on_cpu import Tape

from warpsmith.base import driver as base_driver
from warpsmith.runtime import capture, while_graph
from warpsmith.runtime.capture import Capture

HANDLE = 2**63 + 5
CONTEXT = 0xC0


class Graphs(Recorder):
    """A graph is a list of nodes, each of which depends on the one before it."""

    def __init__(self, real):
        super().__init__(real)
        self.kernels = launch_on_cpu.library(
            while_graph.SOURCE, (("THREADS", while_graph.THREADS),)
        )
        self.graphs, self.tapes, self.arrays, self.functions = {}, [], [], []
        self.alive, self.runs, self.stream, self.pool_bytes = set(), 0, 7, 0

    def capture(self, work, device):
        tape = Tape()
        result = tape.record(work)
        self.tapes.append(tape)
        number = len(self.tapes)
        return Capture(
            types.SimpleNamespace(raw_cuda_graph=lambda: number), result, self.pool_bytes
        )

    def cuModuleGetFunction(self, module, name):
        self.functions.append(name.decode())
        return self.ok, self.real.CUfunction(len(self.functions))

    def cuGraphCreate(self, flags):
        self.graphs[number := 1000 + len(self.graphs)] = []
        return self.ok, self.real.CUgraph(number)

    def cuGraphConditionalHandleCreate(self, graph, context, default, flags):
        return self.ok, self.real.CUgraphConditionalHandle(HANDLE)

    def cuGraphGetNodes(self, graph, most):
        return self.ok, [], len(self.tapes[int(graph) - 1].calls)

    def add(self, graph, after, count, run):
        nodes = self.graphs[int(graph)]
        assert [int(node) for node in after or ()] == [len(nodes)] * count and count == bool(nodes)
        nodes.append(run)
        return self.ok, self.real.CUgraphNode(len(nodes))

    def cuGraphAddChildGraphNode(self, graph, after, count, child):
        return self.add(graph, after, count, self.tapes[int(child) - 1].replay)

    def cuGraphAddKernelNode(self, graph, after, count, node):
        raw = struct.unpack("P7I4P", ctypes.string_at(node.getPtr(), 72))
        function, blocks, y, z, threads, *rest, pointers, extra, kernel, context = raw
        assert (y, z, *rest, extra, kernel, context) == (1, 1, 1, 1, 0, 0, 0, 0)
        name = self.functions[function - 1]
        each = (ctypes.c_void_p * {"enter": 3, "repeat": 5}[name]).from_address(pointers)
        arguments = [ctypes.string_at(at, 8) for at in each]
        return self.add(
            graph, after, count, lambda: self.kernels.run(name, blocks, threads, arguments)
        )

    def cuGraphAddNode(self, graph, after, edges, count, node):
        raw = struct.unpack("4iQiIPP", ctypes.string_at(node.getPtr(), 48))
        assert raw == (13, 0, 0, 0, HANDLE, 1, 1, 0, CONTEXT)  # conditional, WHILE, one body
        body = int(self.cuGraphCreate(0)[1])
        self.arrays.append(ctypes.c_void_p(body))
        ctypes.c_void_p.from_address(node.getPtr() + 32).value = ctypes.addressof(self.arrays[-1])

        def loop():
            assert self.kernels.variable("handle_set", ctypes.c_uint64).value == HANDLE
            while self.kernels.variable("condition").value:
                self.run(body)

        return self.add(graph, after, count, loop)

    cuGraphAddNode_v2 = cuGraphAddNode

    def cuGraphInstantiate(self, graph, flags):
        self.alive.add(int(graph))
        return self.status, self.real.CUgraphExec(int(graph))

    def cuGraphExecDestroy(self, executable):
        self.alive.remove(int(executable))

    def cuGraphLaunch(self, executable, stream):
        assert int(executable) in self.alive and stream == self.stream
        self.runs += 1
        self.run(int(executable))
        return (self.ok,)

    def run(self, graph):
        for node in self.graphs[graph]:
            node()


def install(monkeypatch):
    fake = Graphs(base_driver.bindings("driver"))
    binary = while_graph.build("sm_90a")
    for module in (base_driver, while_graph):
        monkeypatch.setattr(module, "bindings", lambda name: fake)
        monkeypatch.setattr(module, "primary_context", lambda index: fake.real.CUcontext(CONTEXT))
        monkeypatch.setattr(module, "selected", lambda index: contextlib.nullcontext())
    monkeypatch.setattr(base_driver, "_module", lambda cubin, index: None)
    monkeypatch.setattr(while_graph, "_kernels", lambda index: binary)
    monkeypatch.setattr(capture, "capture", fake.capture)
    monkeypatch.setattr(while_graph, "obstacle", lambda device: None)
    monkeypatch.setattr(capture, "current_stream", lambda device: fake.stream)
    monkeypatch.setattr(capture, "most_bytes", lambda device: 2**30)
    return fake
