"""The plans that replay CUDA graphs, and when they are tried."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import warpsmith
from warpsmith.planner import plans, search
from warpsmith.planner.example import Example

GPU = pytest.mark.gpu
LOG = []
COMPILERS = ["eager", "warpsmith", pytest.param("warpsmith+inductor", marks=GPU)]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(
            nn.Sequential(nn.Conv2d(8, 8, size, padding="same"), nn.BatchNorm2d(8), nn.Tanh())
            for size in (1, 3, 5)
        )
        self.head = nn.Linear(24, 4)

    def forward(self, x):
        return self.head(torch.cat([part(x) for part in self.parts], 1).mean((2, 3)))


@pytest.fixture
def images(graph_device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return lambda batch=2: torch.randn(batch, 8, 12, 12, device=graph_device)


def on(device, compiler):
    if device.type == "cpu" and "inductor" in compiler:
        pytest.skip("Inductor's C++ loops cannot be recorded")
    return Branches().to(device)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("launch", ["+graph", "+streams"])
def test_inference(graph_device, images, compiler, launch, tmp_path):
    model = on(graph_device, compiler).eval()
    fast = warpsmith.optimize(model, (images(),), plans=[compiler + launch])
    (plan,) = fast.report.plans
    (captured,) = plan.captures
    assert (captured.streams > 1) == (launch == "+streams"), captured
    assert plan.peak_bytes >= captured.bytes > 0 and "CUDA graph" in str(fast.report)
    fast.save(tmp_path / "plan")
    for each in (fast, warpsmith.load(tmp_path / "plan", model)):
        graphs, xs = each._warpsmith.plan.captured, [images(n) for n in [2] * 4 + [3, 5] * 5]
        before = graphs.replayed
        with torch.no_grad():
            assert_close([each(x) for x in xs], [model(x) for x in xs], rtol=1e-4, atol=1e-4)
        assert graphs.replayed >= before + 5 and not graphs.reasons


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("launch", ["+graph", "+streams"])
def test_training(graph_device, images, compiler, launch):
    model = on(graph_device, compiler).train()
    twin, xs = copy.deepcopy(model), [images() for _ in range(5)]
    fast = warpsmith.optimize(model, (images(),), plans=[compiler + launch], training=True)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    graphs = fast._warpsmith.plan.captured
    before = graphs.replayed
    for each in (fast, twin):
        optimiser = torch.optim.SGD(each.parameters(), 0.1, momentum=0.9)
        for x in xs:
            optimiser.zero_grad()
            each(x).square().mean().backward()
            optimiser.step()
    assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-4)
    assert graphs.replayed == before + len(xs)


@pytest.mark.parametrize(("share", "tried"), [(0.9, True), (0.1, False)])
def test_graphs_are_tried_where_the_gpu_waits(graph_device, monkeypatch, share, tried):
    monkeypatch.setattr(Example, "host_share", lambda *_: share)
    monkeypatch.setattr(search.plans, "select", lambda *_: ["eager", "warpsmith"])
    report = warpsmith.optimize(
        lambda x: (x @ x).sin(), (torch.randn(8, 8).to(graph_device),)
    ).report
    statuses = {plan.name: plan.status for plan in report.plans}
    expected = {"eager": "ok", "warpsmith": "ok"}
    for name in list(expected) if tried else ():
        expected |= {f"{name}+graph": "ok", f"{name}+streams": "skipped"}
    assert statuses == expected and report.plan("eager").host_share == share
    assert "one chain" in str(report) if tried else "keeps the GPU busy" in str(report)


@torch.library.custom_op("tests::logged", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def logged(x: torch.Tensor) -> torch.Tensor:
    LOG.append(x.shape)
    return x + 1


logged.register_fake(torch.empty_like)


def test_the_report_says_what_runs_without(graph_device):
    def partly(x):
        y = (x @ x).sin()
        torch._dynamo.graph_break()
        return logged(y * 2)

    x = torch.randn(8, 8, device=graph_device)
    fast = warpsmith.optimize(partly, (x,), plans=["eager+graph"])
    assert len(fast.report.plans[0].captures) == 1
    assert "without a CUDA graph, as tests.logged has effects" in str(fast.report)
    LOG.clear()
    assert_close([fast(x) for _ in range(3)], [partly(x)] * 3)
    assert len(LOG) == 4
    report = warpsmith.optimize(logged, (x,), plans=["eager", "eager+graph"]).report
    assert report.plans[1].reason.startswith("nothing could be captured: tests.logged")


@GPU
def test_work_on_the_cpu_is_named():
    def mixed(x):
        return x + x.cpu().sum(0).to(x.device)

    x = torch.randn(8, 8, device="cuda")
    report = warpsmith.optimize(mixed, (x,), plans=["eager", "eager+graph"]).report
    assert "cpu is on cpu (test_launch_plans.py:" in report.plans[1].reason


@pytest.mark.parametrize("compiler", ["eager", "warpsmith"])
def test_a_dropped_module_frees_its_graphs_and_the_model(graph_device, images, compiler):
    model = on(graph_device, compiler).eval()
    fast = warpsmith.optimize(model, (images(),), plans=[compiler + "+graph"])
    (replay,) = map(weakref.ref, fast._warpsmith.plan.captured.replays)
    weight = weakref.ref(model.head.weight)
    del fast, model
    gc.collect()
    gc.collect()  # what the plan has let go of
    assert replay() is None and weight() is None


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("inside", [False, True])
def test_backward_uses_the_mask_of_forward(graph_device, compiler, inside):
    def drop(x):
        return nn.functional.dropout(x.sin(), 0.5)

    def layer(x):
        return checkpoint(drop, x, use_reentrant=False) if inside else drop(x)

    on(graph_device, compiler)
    plan = plans.Plan(compiler + "+graph")
    call, x = plan.caller(0, [layer]), torch.ones(256, device=graph_device, requires_grad=True)
    for _ in range(4):
        y = call(layer, (x,), {})
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0] != 0, y != 0)
    assert inside or plan.captured.replayed == 3


def test_a_read_beyond_an_argument_is_not_given_a_copy(graph_device):
    x = torch.arange(12.0, device=graph_device)[4:8]
    fast = warpsmith.optimize(
        lambda x: x.as_strided([3], [1], 8) + 1, (x,), plans=["eager", "eager+graph"]
    )
    assert "as_strided" in fast.report.plan("eager+graph").reason


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_generate(graph_device, cache):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=99, **sizes)
    model = transformers.LlamaForCausalLM(config).to(graph_device).eval()
    prompt = torch.randint(3, 99, (1, 5), device=graph_device)
    fast = warpsmith.optimize(model, {"input_ids": prompt}, plans=["eager+streams"])
    settings = {"max_new_tokens": 12, "min_new_tokens": 12, "cache_implementation": cache}
    settings |= {"do_sample": False, "disable_compile": True}
    for _ in range(3):
        assert_close(fast.generate(prompt, **settings), model.generate(prompt, **settings))
    assert fast._warpsmith.plan.captured.replays


@GPU
def test_inductors_dropout_draws_anew_in_each_replay():
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5)).cuda().train()
    x = torch.randn(32, 64, device="cuda")
    fast = warpsmith.optimize(model, (x,), plans=["warpsmith+inductor+streams"], training=True)
    graphs, masks = fast._warpsmith.plan.captured, []
    before = graphs.replayed
    for _ in range(3):
        (gradient,) = torch.autograd.grad((y := fast(x)).sum(), model[0].bias)
        masks.append(y != 0)
        assert_close(gradient, 2.0 * masks[-1].sum(0))
    assert graphs.replayed == before + 3 and not torch.equal(*masks[1:])


def test_a_cpu_has_no_graphs():
    fast = warpsmith.optimize(torch.sin, (torch.ones(3),), plans=["eager", "warpsmith+graph"])
    assert fast.report.plan("warpsmith+graph").reason == "CUDA graphs need a GPU"


def settings():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")],
        (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()),
        torch.backends.cuda.flash_sdp_enabled(),
        torch._C._are_functorch_transforms_active(),
    )


def in_autocast(x):
    with torch.autocast(x.device.type, torch.float16):
        return logged(x @ x)


def in_inference_mode(x):
    with torch.inference_mode():
        return logged(x @ x)


def in_one_backend(x):
    with sdpa_kernel(SDPBackend.MATH):
        return logged(x @ x)


def in_vmap(x):
    return torch.vmap(lambda row: row * logged(x))(x)


def in_jvp(x):
    return torch.func.jvp(lambda y: y.sin() * logged(x), (x * 2,), (x * 3,))


@pytest.mark.parametrize(
    "function", [in_autocast, in_inference_mode, in_one_backend, in_vmap, in_jvp]
)
def test_a_refusal_inside_a_block_leaves_no_setting_behind(graph_device, function):
    plan, x, before = plans.Plan("eager+graph"), torch.randn(4, 4, device=graph_device), settings()
    call = plan.caller(0, [function])
    for _ in range(3):
        assert_close(call(function, (x,), {}), function(x))
        assert settings() == before
    assert ["tests.logged" in reason for reason in plan.captured.reasons] == [True]


def test_a_tensor_that_dynamo_keeps_in_its_graph_is_written_once_a_call(graph_device):
    total = torch.zeros(3, device=graph_device)
    torch._dynamo.mark_static_address(total, guard=True)

    def count(x):
        return total.add_(x) * 2

    call = plans.Plan("eager+graph").caller(0, [count])
    assert [call(count, (torch.ones_like(total),), {})[0].item() for _ in range(4)] == [2, 4, 6, 8]
