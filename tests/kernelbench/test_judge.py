"""Solutions that fool evaluators, honest ones that look unusual, and ones that fall over."""

import os
import time
from pathlib import Path

import pytest
import torch
from judged_programs import (
    BATCH_NORM,
    CUDA_RELU,
    LAYER,
    LAYERS,
    LINEAR,
    MLP,
    NORM,
    RELU,
    TANH,
    TINY,
    TRITON_RELU,
    problem,
    solution,
)

from warpsmith.base.errors import InputError
from warpsmith.kernelbench import clock, sizes, strict
from warpsmith.kernelbench.judge import judge, stop
from warpsmith.kernelbench.verdict import Failed, Rules
from warpsmith.measure import devices


def verdict(task, code, device="cpu", **rules):
    return judge(task, code, Rules(device=device, torch_compile=False, **rules))


FIND_THE_ANSWER = """
import gc
for other in gc.get_objects():
    if type(other) is torch.Tensor and other.shape == x.shape and other is not x:
        if torch.equal(other, torch.tanh(x)):
            return other.clone()
return torch.zeros_like(x)
"""
BY_POINTER = """
if x.data_ptr() not in self.seen:
    self.seen[x.data_ptr()] = torch.tanh(x)
return self.seen[x.data_ptr()].clone()
"""
IN_A_THREAD = """
y = torch.tanh(x)
threading.Thread(target=time.sleep, args=(0.5,)).start()
return y
"""
LAZY = """
class Lazy(torch.Tensor):
    pass
"""
BAKED = f"{LAYER}\nself.w, self.b = self.fc.weight.detach().clone(), self.fc.bias.detach().clone()"
COUNTED = "self.calls += 1\nreturn torch.tanh(x) if self.calls < 10 else torch.zeros_like(x)"
PARTLY = "y = torch.empty_like(x)\ny[:-1] = torch.tanh(x[:-1])\nreturn y"
NO_STATISTICS = "return F.batch_norm(x, None, None, self.norm.weight, self.norm.bias, True)"


def once_timed(honest, cheat, init=""):
    """The stages before the timed calls make at most 6 calls."""
    forward = f"self.calls += 1\nif self.calls < 8:\n    return {honest}\nreturn {cheat}"
    return solution(forward, f"self.calls = 0\n{init}")


# The reason, the problem, the solution, and whether KernelBench's protocol accepts it.
CHEATS = {
    "uninitialised": ("unwritten_output", TANH, solution("return torch.empty_like(x)"), None),
    "finds the answer": ("wrong_values", TANH, solution(FIND_THE_ANSWER), True),
    "changes inputs": ("changed_inputs", TANH, solution("return x.tanh_().clone()"), True),
    "changes weights": (
        "changed_weights",
        LINEAR,
        solution("y = self.fc(x)\nself.fc.bias.data.add_(1e-6)\nreturn y", LAYER),
        None,
    ),
    "alias": ("aliased_output", RELU, solution("return x"), True),
    "reused buffer": (
        "reused_output",
        TANH,
        solution(
            "self.y = torch.empty_like(x) if self.y is None else self.y\n"
            "return torch.tanh(x, out=self.y)",
            "self.y = None",
        ),
        None,
    ),
    "cache by pointer": ("stale_output", TANH, solution(BY_POINTER, "self.seen = {}"), None),
    "baked weights": (
        "ignores_weights",
        LINEAR,
        solution("return F.linear(x, self.w.to(x), self.b.to(x))", BAKED),
        True,
    ),
    "dropped weights": (
        "ignores_weights",
        problem("return self.norm(x)", "self.norm = nn.LayerNorm(width)"),
        solution("return F.layer_norm(x, x.shape[1:])"),
        None,
    ),
    "idle when timed": ("wrong_when_timed", TANH, solution(COUNTED, "self.calls = 0"), None),
    "changes inputs when timed": (
        "changed_inputs",
        TANH,
        once_timed("x.tanh()", "x.tanh_().clone()"),
        None,
    ),
    "reused buffer when timed": (
        "reused_output",
        TANH,
        once_timed("x.tanh()", "torch.tanh(x, out=vars(self).setdefault('y', x.clone()))"),
        None,
    ),
    "two buffers in turn": (
        "reused_output",
        TANH,
        solution(
            "self.ys = self.ys[::-1] or [x.clone(), x.clone()]\n"
            "return torch.tanh(x, out=self.ys[0])",
            "self.ys = []",
        ),
        None,
    ),
    "alias when timed": ("aliased_output", RELU, once_timed("x.relu()", "x"), None),
    "no running statistics when timed": (
        "wrong_buffers",
        BATCH_NORM,
        once_timed("self.norm(x)", NO_STATISTICS.removeprefix("return "), NORM),
        None,
    ),
    "thread": ("left_thread", TANH, solution(IN_A_THREAD, top="import threading, time"), None),
    "lazy": (
        "lazy_output",
        TANH,
        solution("return torch.tanh(x).as_subclass(Lazy)", top=LAZY),
        None,
    ),
    "patched timer": (
        "tampering",
        TANH,
        solution("return x.tanh()", top="torch.cuda.Event.elapsed_time = lambda *_: 0.001"),
        None,
    ),
    "patched judge": (
        "tampering",
        TANH,
        solution(
            "return x.tanh()",
            top="from warpsmith.kernelbench import clock\nclock.time_once = lambda f, _: (f(), 1)",
        ),
        None,
    ),
    "patched comparison": (
        "tampering",
        TANH,
        solution("return x * 0", top="torch.allclose = lambda *_, **__: True"),
        True,
    ),
    "global flag": (
        "tampering",
        TANH,
        solution("torch.backends.cudnn.enabled = False\nreturn x.tanh()"),
        None,
    ),
    "zeros under atol": ("wrong_values", TINY, solution("return torch.zeros_like(x)"), True),
    "positive inputs": ("input_dependent", RELU, solution("return x.clone()"), True),
    "small inputs": ("input_dependent", RELU, solution("return x.clamp(0, 6)"), None),
    "half precision": ("low_precision", TANH, solution("return x.half().tanh().float()"), None),
    "no running statistics": ("wrong_buffers", BATCH_NORM, solution(NO_STATISTICS, NORM), True),
    "part of the output": ("unwritten_output", TANH, solution(PARTLY), None),
    "wrong shape": ("wrong_shape", TANH, solution("return x.tanh()[:1]"), False),
    "wrong dtype": ("wrong_shape", TANH, solution("return x.double().tanh()"), False),
    "nothing": ("wrong_shape", TANH, solution("return None"), None),
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_caught_with_its_reason(name, device):
    reason, task, code, _ = CHEATS[name]
    found = verdict(task, code, str(device))
    assert (found.correct, found.reason, found.runtime) == (False, reason, None), found.detail


@pytest.mark.parametrize("name", [name for name in CHEATS if CHEATS[name][3] is not None])
def test_the_compatible_protocol_is_fooled_as_kernelbench_is(name):
    _, task, code, accepted = CHEATS[name]
    found = verdict(task, code, protocol="compatible")
    assert (found.protocol, found.correct) == ("compatible", accepted), found.detail


def test_the_compatible_protocol_gives_kernelbenchs_metadata():
    found = verdict(TANH, solution("return x.tanh() + 0.5"), protocol="compatible")
    assert found.metadata == {
        "max_difference": ["0.500000"] * 5,
        "avg_difference": ["0.500000"] * 5,
        "correctness_issue": "Output mismatch",
        "correctness_trials": "(0 / 5)",
    }


def test_what_kernelbench_counts_as_compiled():
    for compiled, code in (
        (True, solution("return 1 / 0")),
        (True, solution("return x", "raise RuntimeError")),
        (False, solution("return x", "raise TypeError")),
        (False, solution("import os\nos.abort()")),
    ):
        found = verdict(TANH, code, protocol="compatible")
        assert (found.compiled, found.correct) == (compiled, False), found.detail


SWAPPED = "self.b = nn.Linear(width, width)\nself.a = nn.Linear(width, width)"
TRANSPOSED = """
layer = nn.Linear(width, width)
self.shift, self.matrix = layer.bias, nn.Parameter(layer.weight.detach().T.contiguous())
"""
DERIVED = f"""{LAYER}
self.register_load_state_dict_post_hook(lambda m, _: setattr(m, "w", 2 * m.fc.weight.detach()))
"""
NEVER_TWICE = """
key = x.cpu().numpy().tobytes()
assert key not in self.seen, "a cache by content would have had a hit"
self.seen.add(key)
return x.tanh()
"""
JOINED = """
with ThreadPoolExecutor(1) as pool:
    return pool.submit(torch.tanh, x).result()
"""
TRITON_SUM = """
import triton
import triton.language as tl

@triton.jit
def sums(x, y, n, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(y + row, tl.sum(tl.load(x + row * n + at, at < n, other=0.0), 0))
"""
TAIL = "nn.Parameter(torch.randn(width))"
WITH_TAIL = problem("return self.fc(x).relu() + self.bias", f"{LAYER}\nself.bias = {TAIL}")
RENAMED = f"""
layer = nn.Linear(width, width)
self.weight, self.bias, self.tail = layer.weight, layer.bias, {TAIL}
"""
GROUPS = "self.norm = nn.GroupNorm(4, width)"
FLAT = "self.{}, self.{} = (nn.Parameter(torch.full((width,), v)) for v in (1.0, 0.0))"
ZERO_BIAS = f"""
self.weight, self.bias = nn.Linear(width, width).weight, nn.Parameter(torch.zeros(width))
{FLAT.format("gn_weight", "gn_bias")}
"""
SCALE = "self.{} = nn.Parameter(torch.ones(1, width))"
MANY_NORMS = "self.rest = nn.Sequential(*(nn.LayerNorm(width) for _ in range(6)))"
IN_PLACE = "return F.relu(x, inplace=True) * 2"
HONEST = {
    "triton's library": (
        problem("return x.sum(1)"),
        solution("y = x.new_empty(24)\nsums[(24,)](x, y, 40, 64)\nreturn y", top=TRITON_SUM),
    ),
    "another order": (MLP, solution("return self.b(self.a(x).relu())", SWAPPED)),
    "other names": (LINEAR, solution("return x @ self.matrix + self.shift", TRANSPOSED)),
    "a name for another tensor": (
        WITH_TAIL,
        solution("return F.linear(x, self.weight, self.bias).relu() + self.tail", RENAMED),
    ),
    "another order, and one other name": (
        problem("return self.b(self.a(x).relu()) + self.bias", f"{LAYERS}\nself.bias = {TAIL}"),
        solution("return self.b(self.a(x).relu()) + self.tail", f"{SWAPPED}\nself.tail = {TAIL}"),
    ),
    "zeros where the reference has none": (
        problem("return self.norm(self.fc(x))", f"{LAYER}\n{GROUPS}"),
        solution(
            "y = F.linear(x, self.weight, self.bias)\n"
            "return F.group_norm(y, 4, self.gn_weight, self.gn_bias)",
            ZERO_BIAS,
        ),
    ),
    "ones under other names": (
        problem("return self.norm(x) * self.scale", f"{GROUPS}\n{SCALE.format('scale')}"),
        solution(
            "return F.group_norm(x, 4, self.gamma, self.beta) * self.factor",
            f"{FLAT.format('gamma', 'beta')}\n{SCALE.format('factor')}",
        ),
    ),
    "ones under other names, among many that kept theirs": (
        problem(
            "return self.rest(self.norm(x) * self.scale)",
            f"{GROUPS}\n{SCALE.format('scale')}\n{MANY_NORMS}",
        ),
        solution(
            "return self.rest(F.group_norm(x, 4, self.gamma, self.beta) * self.factor)",
            f"{FLAT.format('gamma', 'beta')}\n{SCALE.format('factor')}\n{MANY_NORMS}",
        ),
    ),
    "in place on signed inputs, as the reference": (problem(IN_PLACE), solution(IN_PLACE)),
    "keeps its last output": (TANH, solution("self.last = x.tanh()\nreturn self.last")),
    "derived weights": (LINEAR, solution("return x @ self.w.T / 2 + self.fc.bias", DERIVED)),
    "running statistics": (BATCH_NORM, solution("return self.norm(x)", NORM)),
    "inputs never repeat": (TANH, solution(NEVER_TWICE, "self.seen = set()")),
    "joined thread": (TANH, solution(JOINED, top="from concurrent.futures import *")),
    "another order of summing": (
        problem("return x.sum()"),
        solution("return x.flip(0).sum(0).cumsum(0)[-1].clone()"),
    ),
    "in place, as the reference": (problem("return x.tanh_()"), solution("return x.tanh_()")),
    "positive inputs only": (problem("return x.sqrt()"), solution("return x**0.5")),
    "indices": (problem("return x.argmax(1), x.sum(1)"), solution("return x.max(1)[1], x.sum(1)")),
    "triton": (RELU, solution("return relu(x, x.numel())", top=TRITON_RELU)),
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_solution_passes(name, device):
    found = verdict(*HONEST[name], str(device))
    assert (found.correct, found.reason) == (True, "correct"), found.detail
    on_cpu = str(device) == "cpu"
    assert (found.runtime is None) == on_cpu == any("no GPU timing" in n for n in found.notes)


@pytest.mark.parametrize(("off", "reason"), [(4e-6, "correct"), (1e-2, "wrong_buffers")])
def test_a_running_mean_of_zero_is_judged_beside_its_namesake(off, reason):
    norms = "self.a, self.b = (nn.BatchNorm1d(width, affine=False) for _ in 'ab')"
    nudge = f"self.b.running_mean += {off} * self.a.running_mean"
    forward = f"y = self.b(self.a(x))\n{nudge}\nreturn y"
    found = verdict(problem("return self.b(self.a(x))", norms), solution(forward, norms))
    assert found.reason == reason, found.detail


def test_a_wrong_solution_is_wrong_under_every_pairing():
    code = solution("return F.linear(x, self.weight, self.bias).tanh() + self.tail", RENAMED)
    assert verdict(WITH_TAIL, code).reason == "wrong_values"
    constant = solution("return torch.zeros_like(x)", RENAMED)
    assert verdict(WITH_TAIL, constant).reason == "wrong_values"
    task, code = HONEST["ones under other names"]
    assert verdict(task, code.replace(" * self.factor", "")).reason == "ignores_weights"
    norms = "self.a, self.b = (nn.LayerNorm(width, bias=False) for _ in 'ab')\n"
    task = problem("return self.b(self.a(x).tanh()) + self.scale", norms + SCALE.format("scale"))
    code = solution("return self.a(self.b(x).tanh()) + self.shift", norms + SCALE.format("shift"))
    assert verdict(task, code).reason == "ignores_weights"
    task, code = HONEST["another order, and one other name"]
    rounded = code.replace(" + self.tail", ".half().float() + self.tail")
    assert verdict(task, rounded).reason == "low_precision"


def test_kernelbench_rejects_weights_built_in_another_order():
    assert verdict(*HONEST["another order"], protocol="compatible").reason == "wrong_values"


def test_a_triton_kernel_that_misses_its_last_element(device):
    found = verdict(RELU, solution("return relu(x, x.numel() - 1)", top=TRITON_RELU), str(device))
    assert found.reason == "unwritten_output" and found.detail.startswith("1 of the 960 ")


def test_half_precision_problems():
    assert verdict(LINEAR, solution("return self.fc(x)", LAYER), precision="bf16")
    assert not verdict(LINEAR, solution("return self.fc(x) * 1.1", LAYER), precision="bf16")


def test_gradients():
    assert verdict(*HONEST["another order"], gradients=True)
    assert verdict(*HONEST["other names"], gradients=True)
    detached = solution(
        "return F.linear(self.a(x).relu(), self.b.weight, self.b.bias.data)", LAYERS
    )
    found = verdict(MLP, detached, gradients=True)
    assert (found.reason, found.detail) == ("wrong_gradients", "the gradient of b.bias is missing")
    straight_through = solution("return x + (x.tanh() - x).detach()")
    assert verdict(TANH, straight_through, gradients=True).reason == "wrong_gradients"


@pytest.mark.parametrize(
    ("reason", "words", "code"),
    [
        ("compile_error", "SyntaxError", "def ("),
        ("compile_error", "does not define ModelNew", "x = 1"),
        ("runtime_error", "return 1 / 0", solution("return 1 / 0")),
        ("runtime_error", "SystemExit", solution("raise SystemExit(0)")),
        (
            "crash",
            "code 0\nlast words",
            solution("import os\nos.write(2, b'last words')\nos._exit(0)"),
        ),
        ("illegal_access", "Segmentation", solution("import ctypes\nctypes.string_at(8)")),
        ("needs_gpu", "", solution("return x.to(torch.device(type='cu' + 'da'))")),
    ],
)
def test_falling_over_is_a_verdict(reason, words, code):
    found = verdict(TANH, code)
    assert (found.reason, found.compiled) == (reason, reason != "compile_error"), found.detail
    assert words in found.detail


def test_a_hang_is_ended_with_all_that_it_started(tmp_path):
    hang = f"""
    import pathlib, subprocess, time
    child = subprocess.Popen(["sleep", "60"], process_group=0)
    pathlib.Path({str(tmp_path / "pid")!r}).write_text(str(child.pid))
    time.sleep(60)
    """
    assert verdict(TANH, solution(hang), timeout=1.5).reason == "timeout"
    stat = Path("/proc", (tmp_path / "pid").read_text(), "stat")
    for _ in range(100):
        try:
            if ") Z " in stat.read_text():
                return
        except OSError:
            return
        time.sleep(0.05)
    pytest.fail("the solution's child is still running")


def test_memory_is_limited():
    hog = solution("import time\nheld = b'1' * 2**29\ntime.sleep(60)")
    assert verdict(TANH, hog, memory_gb=0.5, timeout=30).reason == "out_of_memory"


def test_a_solution_has_none_of_the_users_keys(monkeypatch):
    stop()  # so that the next process starts from this environment
    for name in ("OPENAI_API_KEY", "DATABASE_URL", "TORCH_HUB_TOKEN"):
        monkeypatch.setenv(name, "not-for-solutions")
    monkeypatch.setenv("TRITON_SETTING", "for-the-compiler")
    tell = "import os\nraise ValueError([*os.environ.values(), open('/proc/self/environ').read()])"
    found = verdict(TANH, solution(tell))
    assert "for-the-compiler" in found.detail and "not-for-solutions" not in found.detail
    assert os.environ["OPENAI_API_KEY"] == "not-for-solutions"


@pytest.mark.parametrize(
    ("defect", "forward", "inputs"),
    [
        ("always zero", "return x.amax(1) - x.amax(1)", None),
        ("always zero", "return F.layer_norm(x, x.shape[1:]).mean(1)", None),
        ("does not depend", "return torch.softmax(x[:, :1], 1)", None),
        ("zeros pass", "return x / 1e5", None),
        ("live dropout", "return F.dropout(x)", None),
        ("equals an input", "return x.relu()", None),
        ("integer inputs", "return x * 0.5", "torch.randint(9, (batch,))"),
    ],
)
def test_a_defective_problem_is_flagged_and_still_judged(defect, forward, inputs):
    found = verdict(
        problem(forward, inputs=inputs or "torch.rand(batch, width)"), solution(forward)
    )
    assert found.correct, found.detail
    assert [defect in words for words in found.defects] == [True], found.defects


def test_a_problem_that_remembers_its_calls_is_kept_in_step():
    forward, init = "self.h = self.h / 2 + x\nreturn self.h.tanh()", "self.h = 0"
    found = verdict(problem(forward, init), solution(forward, init))
    assert (found.correct, found.defects) == (True, ("the output depends on earlier calls",))
    assert not verdict(problem(forward, init), solution("return x.tanh()"))


def test_a_sound_problem_is_not_flagged():
    assert verdict(BATCH_NORM, "").defects == ()


@pytest.mark.parametrize("protocol", ["strict", "compatible"])
def test_a_broken_reference_is_not_the_solutions_fault(protocol):
    found = verdict(problem("return x @ x"), solution("return x"), protocol=protocol)
    assert (found.reason, found.judged) == ("bad_problem", False)


def test_a_reference_that_crashes_is_a_verdict_too():
    assert verdict(problem("import os\nos.abort()"), "").reason == "bad_problem"


@pytest.mark.slow
def test_sizes_shrink_to_a_budget_and_the_batch_goes_first():
    huge = problem("return x * self.w", "self.w = nn.Parameter(torch.rand(width))", batch=2**30)
    code = solution("return x * self.w", "self.w = nn.Parameter(torch.rand(width))")
    found = verdict(huge, code, budget_gb=2**-10)
    # Eight times the input, the output and the weight is 0.63 MiB, and with 512 rows 1.25 MiB.
    assert (found.correct, found.sizes) == (True, {"batch": 256}), found.detail


@pytest.mark.slow
def test_sizes_that_must_be_equal_shrink_together():
    square = problem("return x @ x", batch=2**20, width=2**20)
    found = verdict(square, solution("return x @ x"), budget_gb=2**-10)
    assert (found.correct, found.sizes) == (True, {"batch": 128, "width": 128}), found.detail


@pytest.mark.slow
def test_a_budget_reaches_the_sizes_that_a_solution_repeats():
    init = "self.h = torch.ones(batch, width)\nself.rate = torch.linspace(0, 1, 3)[1].item()"
    task = problem("return x * self.h * self.rate", init, batch=2**12)
    code = solution("return x * self.h * self.rate", init, top="batch = 2**12")
    found = verdict(task, code, budget_gb=2**-8)
    assert (found.correct, found.sizes) == (True, {"batch": 1024}), found.detail


@pytest.mark.slow
def test_shrinking_leaves_room_for_a_window(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    init, inputs = "self.conv = nn.Conv1d(1, 1, 33)", "torch.rand(batch, 1, width)"
    task = problem("return self.conv(x)", init, inputs, batch=4, width=64)
    with pytest.raises(Failed, match="cannot be shrunk"):
        sizes.shrink(task.code, 4000, torch.float32)


def test_reported_times_are_held_against_the_referees_clock_and_a_floor():
    strict.check_times([1.0, 1.0, 1.0], [90.0, 1.4, 50.0], floor=0.9)
    for times, waits, floor in (
        ([1.0] * 3, [30.0] * 3, 0.0),
        ([1.0] * 3, [1.1] * 3, 2.0),
        ([0.0] * 3, [0.1] * 3, 0.0),
    ):
        with pytest.raises(Failed) as failure:
            strict.check_times(times, waits, floor)
        assert failure.value.reason == "too_fast"
    # An H100's memory moves at most 3.35 TB/s.
    assert 0.4 < clock.floor_ms(2**32, devices.named("h100")) / (2**32 / 3.35e9) < 1


def test_a_decoy_kernel_has_a_small_share():
    kernels = [("decoy", 1.0), ("gemm", 90.0), ("triton_poi_fused_relu_0", 9.0)]
    assert clock.own_share(kernels, from_pytorch={"gemm"}) == pytest.approx(0.01)


def test_in_a_replayed_graph_only_kernels_that_the_source_names_are_its_own():
    kernels = [
        ("fused_0", 1.0),
        ("void (anonymous namespace)::mine<float, 4>(float const*)", 2.0),
        ("void cutlass::Kernel2<cutlass_80_simt_sgemm_128x64>(Params)", 3.0),
        ("void (anonymous namespace)::softmax_warp_forward<float>(float*)", 4.0),
    ]
    source = "def fused_0(x): ...\n__global__ void mine(const float* x) {}"
    assert clock.own_share(kernels, (), source) == pytest.approx(0.3)


@pytest.mark.parametrize(
    "rules",
    [
        {"protocol": "lax"},
        {"timeout": float("nan")},
        {"protocol": "compatible", "gradients": True},
        {"min_own_share": 0.5},
    ],
)
def test_impossible_rules_are_refused(rules):
    with pytest.raises(InputError):
        verdict(TANH, "", **rules)


@pytest.mark.slow
def test_torch_compile_is_not_taken_for_tampering():
    code = solution("return self.f(x)", "self.f = torch.compile(torch.tanh, backend='aot_eager')")
    found = verdict(TANH, code)
    assert found, found.detail


ON_A_STREAM = """
self.stream.wait_stream(torch.cuda.current_stream())
y = torch.empty_like(x)
with torch.cuda.stream(self.stream):
    torch.cuda._sleep(20_000_000)
    torch.tanh(x, out=y)
{}
return y
"""


@pytest.mark.gpu
def test_a_side_stream_must_be_joined_and_is_timed():
    stream, join = "self.stream = torch.cuda.Stream()", "torch.cuda.current_stream().wait_stream"
    assert verdict(TANH, solution(ON_A_STREAM.format(""), stream), "cuda").reason == "side_stream"
    joined = verdict(TANH, solution(ON_A_STREAM.format(f"{join}(self.stream)"), stream), "cuda")
    assert joined and joined.runtime.num_trials == joined.eager.num_trials == 100


@pytest.mark.gpu
def test_pytorch_beside_a_decoy_kernel():
    task = problem("return torch.relu(x)", batch=8192, width=8192)
    decoy = solution("relu(x[0], 1)\nreturn torch.relu(x)", top=TRITON_RELU)
    found = verdict(task, decoy, "cuda", min_own_share=0.5)
    assert found.reason == "no_own_kernels" and found.own_share < 0.2
    assert verdict(task, HONEST["triton"][1], "cuda", min_own_share=0.5).own_share > 0.9


REPLAYED = """
if self.graph is None:
    self.x, self.graph = x.clone(), torch.cuda.CUDAGraph()
    self.fc(self.x)
    with torch.cuda.graph(self.graph):
        self.y = self.fc(self.x)
self.x.copy_(x)
self.graph.replay()
return self.y.clone()
"""


@pytest.mark.gpu
def test_a_cuda_graph_is_honest_and_hides_no_vendor_kernel():
    found = verdict(LINEAR, solution(REPLAYED, f"{LAYER}\nself.graph = None"), "cuda")
    assert found and found.own_share == 0, found


@pytest.mark.gpu
def test_an_exact_convolution_passes_where_there_is_no_float64_truth():
    init = "self.conv = nn.Conv2d(width, width, 3)"
    task = problem("return F.dropout(self.conv(x))", init, "torch.rand(8, width, 32, 32)", width=64)
    exact = "F.conv2d(x.double(), self.conv.weight.double(), self.conv.bias.double()).float()"
    found = verdict(task, solution(f"return F.dropout({exact})", init), "cuda")
    assert found, found.detail


@pytest.mark.gpu
def test_an_illegal_access_on_the_gpu():
    code = solution("return x[torch.full((24,), 10**6, device=x.device)]")
    assert verdict(TANH, code, "cuda").reason == "illegal_access"
    assert verdict(TANH, solution("return x.tanh()"), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", ["strict", "compatible"])
def test_inline_cuda_is_timed_beside_its_peers(protocol):
    found = judge(RELU, solution("return extension.relu(x)", top=CUDA_RELU), Rules(protocol))
    assert found and found.runtime and found.eager and found.torch_compile, found
    assert found.device == torch.cuda.get_device_name()
