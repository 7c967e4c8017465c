"""What lets many judgements share a GPU, as far as a CPU can show it."""

import contextlib
import ctypes
import socket
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from judged_programs import LAYER, LINEAR, RELU, TANH, TRITON_RELU, problem, solution

from warpsmith.base import settings
from warpsmith.kernelbench import (
    evaluate,
    guards,
    judge,
    processes,
    referee,
    sharing,
    sources,
    windows,
)
from warpsmith.kernelbench.player import Draw, Player
from warpsmith.kernelbench.runs import Run
from warpsmith.kernelbench.verdict import Rules, Verdict
from warpsmith.kernelbench.wire import Channel
from warpsmith.measure import turns

CPU = torch.device("cpu")


@pytest.fixture
def gpu(monkeypatch):
    """Makes a judge's locks, which are real, for a GPU that is the CPU."""
    monkeypatch.setattr(sharing, "name_of", lambda device: "imagined")
    return lambda waiting=lambda now: None: sharing.Gpu(CPU, waiting)


@contextlib.contextmanager
def beside(section):
    """Yields an event that is set once another thread has got into the section."""
    entered = threading.Event()

    def enter():
        with section():
            entered.set()

    thread = threading.Thread(target=enter, daemon=True)
    thread.start()
    yield entered


@pytest.mark.parametrize(
    ("held", "wanted", "waits"),
    [
        ("turn", "turn", True),
        ("turn", "starting", False),
        ("starting", "starting", False),
        ("starting", "timing", True),
        ("timing", "starting", True),
    ],
)
def test_who_waits_for_whom(gpu, held, wanted, waits):
    told = []
    with getattr(gpu(), held)(), beside(getattr(gpu(told.append), wanted)) as entered:
        assert entered.wait(0.2 if waits else 30) != waits
        assert not waits or told[-1:] in ([True], [])
    assert entered.wait(30) and told[0] and not told[-1]


@pytest.mark.parametrize(
    ("parked", "free", "passed_on"), [(6, 10, True), (0, 90, False), (4, 90, True), (4, 60, False)]
)
def test_the_turn_is_passed_on_while_dynamo_compiles(gpu, monkeypatch, parked, free, passed_on):
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 5)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 100))
    seen = []

    def backend(graph, inputs):
        with beside(gpu().turn) as entered:
            seen.append(entered.wait(30 if passed_on else 0.2))
        return graph

    with gpu().turn(parked):
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
        with beside(gpu().turn) as afterwards:
            assert not afterwards.wait(0.2)
    assert seen == [passed_on] and afterwards.wait(30)


def test_peers_are_timed_in_a_turn(gpu, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda model: compiled.append(model) or model)
    arguments = LINEAR.code, "", Rules(timed_calls=4), CPU, torch.float32, None, gpu()
    one = referee._Referee(*arguments, problem=sources.run(LINEAR.code, "problem"))
    one.found["device"] = "imagined"
    one._time_peers(correct=True)
    assert not one.notes and compiled == [one.reference]
    assert one.found["eager"].num_trials == one.found["torch_compile"].num_trials == 4


@pytest.mark.filterwarnings("ignore:.*is multi-threaded:DeprecationWarning")
def test_time_spent_waiting_for_the_gpu_is_no_timeout(tmp_path, monkeypatch):
    def echo(channel):
        while True:
            channel.send(*channel.receive())

    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(processes, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    process = processes.Process(echo, tmp_path / "log", seconds=5, memory=2**40)
    try:
        clock.now += 100
        process.tell({"a": 1})
        assert process.ask(None)[0] == {"a": 1}
    finally:
        process.end()


def test_large_tensors_go_through_the_window():
    sent = {
        "ragged": torch.rand(301, 1001).T,
        "small": torch.arange(5),
        "empty": torch.empty(0, 3),
        "odd": torch.rand(2**18 + 3) > 0.5,
    }
    window = torch.zeros(100_001, dtype=torch.uint8)
    ours, theirs = socket.socketpair()
    with ours, theirs, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(Channel(ours, window=window).send, {"a": 1}, sent)
        message, got = Channel(theirs, window=window).receive()
        sending.result()
    assert message == {"a": 1} and window.any()
    assert all(torch.equal(got[name], tensor) for name, tensor in sent.items())


def test_outputs_and_weights_larger_than_a_socket_should_carry(device):
    task = problem("return self.fc(x)", LAYER, batch=300, width=300)
    rules = Rules(device=device, timed_calls=2, torch_compile=False)
    found = judge.judge(task, solution("return self.fc(x)", LAYER), rules)
    assert found, found.detail
    assert not any("crossed the host" in note for note in found.notes)
    wrong = solution("y = self.fc(x)\ny[-1, -1] += 1\nreturn y", LAYER)
    assert not judge.judge(task, wrong, rules)


@pytest.mark.parametrize("fault", [None, "refused", "other memory"])
def test_a_gpu_window_is_used_only_if_both_see_it(monkeypatch, fault):
    real = pytest.importorskip("cuda.bindings.driver")
    memory = {address: torch.zeros(64, dtype=torch.uint8) for address in (1, 2)}
    handle, ticket = real.CUipcMemHandle(), bytes(range(64))
    ctypes.memmove(handle.getPtr(), ticket, 64)

    def open_handle(given, flags):
        assert ctypes.string_at(given.getPtr(), 64) == ticket
        status = real.CUresult.CUDA_ERROR_NOT_SUPPORTED if fault == "refused" else 0
        return status, real.CUdeviceptr(2 if fault else 1)

    driver = types.SimpleNamespace(
        CUipcMemHandle=real.CUipcMemHandle,
        cuMemAlloc=lambda size: (0, real.CUdeviceptr(1)),
        cuIpcGetMemHandle=lambda address: (0, handle),
        cuIpcOpenMemHandle=open_handle,
    )
    monkeypatch.setattr(windows, "bindings", lambda name: driver)
    monkeypatch.setattr(windows, "_at", lambda address, device: memory[address])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    window, words = windows.offer(CPU)
    assert windows.accept(words, CPU) is (None if fault else window)


def test_poison_fills_gaps_and_pins_no_more_than_an_output():
    output = 8 * 2**30
    blocks = [{"size": 12345, "state": "inactive"}, {"size": 999, "state": "active_allocated"}]
    sizes = guards.baits([output] * 3, [{"blocks": blocks}], room=20 * 2**30)
    assert sizes.count(output) == 2 and max(sizes) == output and sum(sizes) <= 20 * 2**30
    assert 12345 in sizes and 999 not in sizes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_fingerprint_sees_any_change(dtype):
    x = torch.randn(70_001).to(dtype)[1:]
    others = [-x, x.flip(0), x.roll(2), x.roll(2 * 4099)]
    for at in (0, 1, 40_001, -1):
        others += [x.clone(), x.clone()]
        others[-1][at] *= -1
        others[-2][at] *= 2
    assert guards.fingerprint(x) == guards.fingerprint(x.clone())
    assert len({guards.fingerprint(t) for t in (x, *others)}) == 1 + len(others)


def test_inputs_are_not_drawn_on_the_cpu_for_want_of_memory():
    calls = []

    def get_inputs():
        calls.append(1)
        raise torch.OutOfMemoryError("CUDA out of memory")

    task = types.SimpleNamespace(get_inputs=get_inputs)
    with pytest.raises(torch.OutOfMemoryError):
        Player(task, torch.nn.Identity, CPU, torch.float32).prepare(Draw(0))
    assert len(calls) == 1


def test_a_turn_on_request_is_taken_only_outside_one(gpu):
    mine = gpu()
    with mine.on_request():
        with turns.held(), beside(gpu().turn) as entered:
            assert not entered.wait(0.2)
        assert entered.wait(30)
        with gpu().turn(), turns.briefly(), beside(gpu().timing) as entered:
            assert not entered.wait(0.2)
        assert entered.wait(30)
        with mine.turn():
            with turns.held():
                pass
            with beside(gpu().turn) as entered:
                assert not entered.wait(0.2)
        assert entered.wait(30)


def test_what_lacked_memory_in_company_is_judged_again_alone(tmp_path, monkeypatch):
    run = Run.open(tmp_path, 1)
    run.add_problems([TANH])
    answers = {
        "a": [Verdict("strict", "out_of_memory"), Verdict("strict", "correct")],
        "b": [Verdict("strict", "correct", notes=(note,)) for note in ("CUDA out of memory", "")],
        "c": [Verdict("strict", "out_of_memory")] * 2,
        "d": [Verdict("strict", "wrong_values")],
    }
    for sample, code in enumerate(answers):
        run.save_solution(1, sample, code)
    last, built = [verdicts[-1] for verdicts in answers.values()], []
    monkeypatch.setattr(judge, "device_of", lambda rules: "cuda:0")
    monkeypatch.setattr(judge, "build", lambda task, code, rules: built.append(code))
    monkeypatch.setattr(judge, "judge", lambda task, code, rules: answers[code].pop(0))
    assert list(evaluate.evaluate(run, Rules(), jobs=2).values()) == last
    assert sorted(built) == list(answers) and not any(answers.values())


REHEARSAL = """
import sys, types, torch, triton
from triton.backends.compiler import GPUTarget
from warpsmith.kernelbench import player, rehearsal, sources

launchers = []
triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_device=lambda: 0, get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    launcher_cls=lambda source, metadata: launchers.append(source.constants),
))
task, answer = sources.run(sys.argv[1], "problem"), sources.run(sys.argv[2], "solution")
device = torch.device("cuda", 0)
rehearsal.rehearse(task, answer.ModelNew(1), device, torch.float32)
print(sorted({size for constants in launchers for size in constants.values()}))
"""


@pytest.mark.slow
def test_a_rehearsal_compiles_every_choice_for_inputs_that_fit_nowhere(tmp_path):
    pytest.importorskip("triton")
    if not torch.version.cuda:
        pytest.skip("needs a CUDA build of PyTorch")
    task = problem("return x", batch=2**40)
    code = solution(
        "return relu(x * self.w, 1000)", "self.w = nn.Parameter(torch.ones(1))", TRITON_RELU
    )
    environment = {
        **judge._environment(),
        "TRITON_CACHE_DIR": str(tmp_path),
        "TRITON_INTERPRET": "0",
    }
    words = sys.executable, "-c", REHEARSAL, task.code, code
    done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == "[256, 512]", done.stderr
    assert len(list(tmp_path.glob("*/kernel.cubin"))) == 2


@pytest.mark.gpu
def test_judging_finds_what_a_rehearsal_compiled():
    code = solution("return relu(x, x.numel())  # rehearsed", top=TRITON_RELU)

    def cubins():
        return set(settings.cache_dir().glob("solutions/*/triton/*/kernel.cubin"))

    before = cubins()
    judge.build(RELU, code, Rules())
    built = cubins()
    found = judge.judge(RELU, code, Rules(timed_calls=3))
    assert found and found.torch_compile, found
    assert len(built - before) == 2 and cubins() == built
