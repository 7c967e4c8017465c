"""Nothing that happens inside a block hangs it, or passes its tasks."""

import signal
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch
from runtime.resident.examples import gpu_interruptions
from torch.multiprocessing.reductions import StorageWeakRef
from torch.profiler import ProfilerActivity
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import warpsmith
from warpsmith.runtime.resident import machines, native


@pytest.fixture
def x(resident, device):
    """Zeros, to which the worker knows how to add."""
    made = torch.full((5,), -2.0, device=device)
    with resident:
        made.add_(1.0).add_(1.0)
    return made


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_leaving_by_an_exception_finishes_the_tasks_and_restores_pytorch(resident, x, error):
    with pytest.raises(error), resident:
        for _ in range(50):
            x.add_(1.0)
        raise error
    assert "data_ptr" not in vars(torch.Tensor)
    before = resident.stats().tasks
    assert (x.add_(1.0).tolist(), resident.stats().tasks) == ([51] * 5, before)


def test_a_second_thread_may_use_pytorch_or_a_block_of_its_own(resident, x):
    inside, outside = x.clone(), x.clone()

    def count(tensor):
        for _ in range(500):
            tensor.add_(1.0)

    threads = [
        threading.Thread(target=count, args=[outside]),
        threading.Thread(target=lambda: (resident.__enter__(), count(inside), resident.__exit__())),
    ]
    before = resident.stats().tasks
    with resident:
        for thread in threads:
            thread.start()
        with resident:
            count(x)
        for thread in threads:
            thread.join(30)
    assert x.tolist() == inside.tolist() == outside.tolist() == [500] * 5
    assert resident.stats().tasks - before == 1000


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(
    "read", ["tolist", "numpy", "__dlpack__", "data_ptr", "__repr__", "median"]
)
def test_reading_memory_waits_for_a_worker_that_is_late(resident, x, read):
    memory = x.numpy()
    with resident:
        machines.host_stream().submit(time.sleep, 0.02)
        x.add_(1.0)
        getattr(x, read)()
        assert memory.tolist() == [1] * 5


@pytest.mark.parametrize("device", ["cpu"])
def test_a_freed_tensor_lives_until_its_task_has_run(resident, x):
    operand, gate = x + 7, threading.Event()
    storage = StorageWeakRef(operand.untyped_storage())
    with resident:
        x.add_(operand).add_(operand)
        resident.flush()
        machines.host_stream().submit(gate.wait, 30)
        x.add_(operand)
        del operand
        alive = not storage.expired()
        gate.set()
    assert alive and storage.expired() and x.tolist() == [21] * 5


def test_tasks_stop_once_a_collective_has_run(resident, x):
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        before = resident.stats().tasks
        with resident:
            torch.distributed.all_reduce(x.add_(1.0))
            x.add_(1.0)
        with resident:
            x.add_(1.0)
    finally:
        torch.distributed.destroy_process_group()
    assert (x.tolist(), resident.stats().tasks - before) == ([3] * 5, 2)


@pytest.mark.parametrize("device, interceptor", [("cpu", "python")])
def test_tasks_stop_once_a_backward_pass_has_used_another_stream(resident, x, monkeypatch):
    leaf = x.clone().requires_grad_()
    loss, before = leaf.sum(), resident.stats().tasks

    def elsewhere(_):
        with monkeypatch.context() as patch:
            patch.setattr(machines.Host, "is_current", lambda _: False)
            x.add_(1.0)
        x.add_(1.0)

    leaf.register_hook(elsewhere)
    with resident:
        torch.autograd.grad(loss, leaf, x[0])
    assert (x.tolist(), resident.stats().tasks) == ([2] * 5, before)


def test_another_dispatch_mode_still_sees_each_call(resident, x):
    seen = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with resident, Noting():
        x.add_(1.0)
    assert (seen, x.tolist()) == ([torch.ops.aten.add_.Tensor], [1] * 5)


@pytest.mark.slow
def test_compiled_code_inside_a_block_comes_after_the_tasks(resident, x):
    def step(x):
        return (x[:, None] * x).sin() @ (x[:, None] + x).cos() + 1

    compiled = torch.compile(step)
    with resident:
        for _ in range(3):
            resident.flush()
            machines.host_stream().submit(time.sleep, 0.05)
            got = compiled(x.add_(1.0))
    torch.testing.assert_close(got, step(torch.full_like(x, 3)))


def test_without_the_cpp_it_warns_and_intercepts_in_python(monkeypatch):
    monkeypatch.setattr(native, "_module", lambda: warpsmith.Unsupported("no compiler"))
    monkeypatch.setattr(native, "interceptor", native.interceptor.__wrapped__)
    with pytest.raises(warpsmith.Unsupported, match="no compiler"):
        warpsmith.resident("cpu", interceptor="native")
    x = torch.zeros(5)
    with pytest.warns(UserWarning, match="slower than eager: no compiler"):
        resident = warpsmith.resident("cpu")
    with resident:
        x.add_(1.0).add_(1.0)
    assert x.tolist() == [2] * 5 and resident.stats().tasks >= 1


def test_bad_arguments_are_refused():
    with pytest.raises(warpsmith.InputError, match="interceptor is one of"):
        warpsmith.resident("cpu", interceptor="fast")
    with pytest.raises(warpsmith.InputError, match="not a device"):
        warpsmith.resident("gpu")
    with pytest.raises(warpsmith.Unsupported, match="not meta"):
        warpsmith.resident("meta")


_ENDLESS = """
import os, sys, torch, warpsmith
x = torch.zeros(5, device=sys.argv[1])
with warpsmith.resident(sys.argv[1], interceptor=sys.argv[2]):
    x.add_(1.0).add_(1.0)
    if not (child := os.fork()):
        os._exit(int(torch.ones(5).add_(1.0).sum()))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    while True:
        x.add_(1.0)
"""


@pytest.mark.slow
def test_a_process_forks_and_ends_at_ctrl_c_inside_a_block(resident, device, interceptor):
    command = [sys.executable, "-c", _ENDLESS, device, interceptor]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stdout.readline() == "10\n"
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_other_work_on_the_gpu_neither_hangs_nor_is_passed(resident):
    for name, (got, expected) in gpu_interruptions(resident).items():
        assert got == expected, name


def test_a_result_keeps_its_memory_while_anything_can_reach_it(resident, device):
    x = torch.ones(64, device=device)
    with resident:
        for _ in range(3):
            view, storage, weak = (x * 2)[1:], (x * 3).untyped_storage(), weakref.ref(x * 4)
            for _ in range(20):
                x * 5
    assert view.tolist() == [2] * 63 and weak() is None
    assert torch.empty(0, device=device).set_(storage).tolist() == [3] * 64


def test_a_profiler_that_starts_inside_a_block_sees_its_operations(resident, x):
    with resident, torch.profiler.profile(activities=[ProfilerActivity.CPU]) as profile:
        for _ in range(5):
            x.add_(1.0)
    assert sum(event.name == "aten::add_" for event in profile.events()) >= 4
