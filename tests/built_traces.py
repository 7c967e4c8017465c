"""Traces in the profiler's format, from a model of a host thread that feeds one stream."""

import contextlib
import json

from warpsmith.analysis.diagnose import diagnose_files

ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float> >(int)"
PRODUCT = "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_NNT"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def event(category, name, start, duration, thread=1, **args):
    on_device = category in ("kernel", "gpu_memcpy", "gpu_memset")
    place = {"pid": 0, "tid": thread + 6} if on_device else {"pid": 100, "tid": thread}
    times = {"ts": start, "dur": duration}
    return {"ph": "X", "cat": category, "name": name, **place, **times, "args": args}


def write(path, events, **metadata):
    path.write_text(json.dumps({**metadata, "traceEvents": events}))
    return path


def report_of(folder, *runs):
    paths = [
        write(folder / f"{rank}.json", run.events, distributedInfo={"rank": rank})
        for rank, run in enumerate(runs)
    ]
    return diagnose_files(paths)


class Run:
    """A launch takes the host 10 us. Its kernel starts then, or 1 us after the one before."""

    def __init__(self, start=1000):
        self.events, self.now, self.free = [], start, 0

    def launch(self, duration, name=ADD, operator="aten::add", pause=0, until=0, **args):
        with self.range(operator, "cpu_op"):
            self.now += 5
            number = self._call("cudaLaunchKernel", 5 + pause)
        start = max(self.now, self.free + 1)
        self.free = max(start, until) + duration
        self.events.append(
            event("kernel", name, start, self.free - start, correlation=number, **args)
        )

    def item(self):
        with self.range("aten::item", "cpu_op"):
            self._copy("Memcpy DtoH (Device -> Pinned)", 2, 5)
            self.wait("cudaStreamSynchronize")

    def upload(self, duration):
        with self.range("aten::to", "cpu_op"):
            self._copy("Memcpy HtoD (Pageable -> Device)", duration, duration)
            self.wait("cudaStreamSynchronize")

    def wait(self, name="cudaDeviceSynchronize"):
        self._call(name, max(self.free - self.now, 0) + 4)

    def spend(self, duration, name=None, category="user_annotation"):
        with self.range(name, category) if name else contextlib.nullcontext():
            self.now += duration

    @contextlib.contextmanager
    def range(self, name, category="user_annotation"):
        start = self.now
        yield
        self.events.append(event(category, name, start, self.now - start))

    def _call(self, name, duration):
        number = len(self.events) + 1
        self.events.append(event("cuda_runtime", name, self.now, duration, correlation=number))
        self.now += duration
        return number

    def _copy(self, name, duration, call_duration):
        start = max(self.now + 5, self.free + 1)
        number = self._call("cudaMemcpyAsync", call_duration)
        self.events.append(event("gpu_memcpy", name, start, duration, correlation=number))
        self.free = start + duration
