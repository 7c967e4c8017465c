"""A model written as a stand-alone file: it needs no warpsmith, and answers as the model does."""

import ast
import contextlib
import copy

import pytest
import torch
from judged_programs import LAYER, LAYERS, NORM, problem
from switches import SWITCHES

from warpsmith.compiler.emit.interpreter import interpreting
from warpsmith.compiler.emit.standalone import Parts
from warpsmith.compiler.export import names, writer
from warpsmith.kernelbench import sharing, solver, sources
from warpsmith.measure import devices


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(problem, device="cpu"):
    how = solver.How(emitter="triton" if device == "cpu" else None, tune_seconds=0)
    gpu = sharing.Gpu(torch.device(device), lambda waiting: None)
    return solver.candidates(problem.code, torch.float32, torch.device(device), how, gpu)


@contextlib.contextmanager
def built(candidate, device="cpu"):
    """The solution, the model in float64 with the same weights, and a way to draw inputs."""
    assert not candidate.failure, candidate.failure
    with interpreting() if device == "cpu" else contextlib.nullcontext():
        module = sources.run(candidate.source, "written")
        models = []
        for kind in (module.ModelNew, module.Model):
            torch.manual_seed(1)
            models.append(kind(*module.get_init_inputs()).to(device))

        def draw():
            given = module.get_inputs()
            return [x.to(device) - 0.5 if torch.is_tensor(x) else x for x in given]

        yield models[0], models[1].double(), draw


def assert_same(new, old, inputs):
    wide = [x.double() if torch.is_tensor(x) else x for x in inputs]
    torch.manual_seed(2)
    got = new(*inputs)
    torch.manual_seed(2)
    with torch.no_grad():
        wanted = old(*wide)
    pairs = (got, inputs, new.state_dict()), (wanted, wide, old.state_dict())
    tensors = [torch.utils._pytree.tree_map_only(float, torch.tensor, side) for side in pairs]
    torch.testing.assert_close(*tensors, check_dtype=False, rtol=1e-4, atol=1e-5)


MODELS = {
    "layers": problem("return self.b(torch.relu(self.a(x))).softmax(1)", LAYERS),
    "statistics": problem("return self.norm(self.fc(x)).relu()", f"{LAYER}\n{NORM}"),
    "nested results": problem("y = x.exp() + 1\nreturn y, [x, {'s': y.sum(0)[..., 1::2]}], 3"),
    "odd names": problem(
        "return self.parts['a b'][1](x).tanh() * self.scales[0]",
        "self.parts = nn.ModuleDict({'a b': nn.Sequential(nn.ReLU(), nn.Linear(width, 3))})\n"
        "self.scales = nn.ParameterList([nn.Parameter(torch.randn(3))])",
    ),
    "a warning": problem("import warnings\nwarnings.warn('slow')\nreturn x.exp() + 1"),
    "written input": problem("x.mul_(2)\nreturn (x + float('-inf')).clamp(min=-1) + x"),
    "new tensors": problem(
        "return (x.sort().values + torch.arange(width).to(x.device)).cumprod(0).sign()"
    ),
    "recurrent": problem(
        "y, (h, c) = self.rnn(x.view(4, 6, width))\nreturn y[:, -1].tanh() + 1, h, c",
        "self.rnn = nn.LSTM(width, 8, 2, batch_first=True, bidirectional=True)",
    ),
    "memory": problem(
        "old = self.state\nself.state = (old.to(x.device) + x).tanh()\nreturn self.state * 2, old",
        "self.register_buffer('state', torch.randn(24, width))",
    ),
}


@pytest.mark.filterwarnings("ignore:slow")
@pytest.mark.parametrize("name", MODELS)
def test_a_written_model_answers_as_the_model_does(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # or an LSTM takes it
    *plans, plain = written(MODELS[name], device)
    assert plans and plain.name == "pytorch"
    for plan in plans:
        imports = [n for n in ast.walk(ast.parse(plan.source)) if "Import" in type(n).__name__]
        assert not any(word in ast.unparse(n) for n in imports for word in ("warpsm", "_induc"))
        assert plan.kernels and "@triton.jit" in plan.source
        with built(plan, device) as (new, old, draw):
            for turn in range(4):
                assert_same(new, old, draw())
                if turn == 2:
                    values = {name: value * 2 for name, value in old.state_dict().items()}
                    for model in (new, old):
                        model.load_state_dict(values)


def test_dropout_draws_pytorchs_own_mask(device):
    dropping = problem("return F.dropout(x.exp(), 0.5).softmax(1)")
    for plan in written(dropping, device)[:-1]:
        assert "another mask" in plan.left["dropout"]
        with built(plan, device) as (new, old, draw):
            for (x,) in (draw(), draw(), draw()):
                torch.manual_seed(3)
                got = new(x)
                torch.manual_seed(3)
                torch.testing.assert_close(got, old(x))


def test_what_it_was_not_compiled_for_is_copied_or_refused():
    plan = written(problem("return self.norm(x).tanh() + 1", NORM))[0]
    with built(plan) as (new, old, draw):
        (x,) = draw()
        assert_same(copy.deepcopy(new), copy.deepcopy(old), [x.T.contiguous().T])
        assert_same(new, old, [torch.rand(x.numel() + 1)[1:].view_as(x)])
        for other in (x[:-1], x.double()):
            with pytest.raises(ValueError, match=r"compiled for the inputs .*\(24, 40\)"):
                new(other)
        with pytest.raises(ValueError, match="other arguments"):
            type(new)(41)
        new.norm.eval()
        with pytest.raises(RuntimeError, match="training modes"):
            new(x)
    with pytest.raises(RuntimeError, match="must be a CUDA tensor"):
        sources.run(plan.source, "written").ModelNew(40)(x)


CONVOLVED = problem(
    "return self.conv(x).tanh() + 1",
    "self.conv = nn.Conv2d(16, 64, 3)",
    "torch.rand(batch, 16, width, width)",
    width=80,
)


@pytest.mark.parametrize(
    ("then", "now"), [(True, True), (True, False), (False, True), (False, False)]
)
def test_a_convolution_in_tf32_is_refused_once_that_is_forbidden(then, now, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", then)
    plan = written(CONVOLVED)[0]
    assert ("nearest_tf32" in plan.source) == then
    module = sources.run(plan.source, "written")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", now)
    # The device is checked last, so that error means that the setting has passed.
    words = "TF32 allowed" if then and not now else "must be a CUDA tensor"
    with pytest.raises(RuntimeError, match=words):
        module.ModelNew(80)(*module.get_inputs())


@pytest.mark.parametrize(
    ("forward", "init", "reason"),
    [
        ("return x.exp() if x.sum() > 0 else x", "", "one graph"),
        ("self.calls += 1\nreturn x * self.calls", "self.calls = 0", "changes self.calls"),
        ("self.log.append(1)\nreturn x * len(self.log)", "self.log = []", "second call differs"),
        ("self.log.append(x + 1)\nreturn x * 2", "self.log = []", "second call differs"),
        ("return x + OUTSIDE", "global OUTSIDE\nOUTSIDE = torch.rand(40)", "neither the model"),
    ],
)
def test_a_model_that_no_graph_stands_for_stays_in_pytorch(forward, init, reason):
    (plain,) = written(problem(forward, init))
    assert reason in plain.left["the whole model"]
    module = sources.run(plain.source, "written")
    assert module.ModelNew is module.Model


def test_names_of_the_problem_keep_their_meaning():
    clashing = problem(
        "return x.amax(1) * maximum + re + len", batch="24\nmaximum, re, len = 2, 3, 4"
    )
    with built(written(clashing)[0]) as (new, old, draw):
        assert_same(new, old, draw())
    theirs = "import os as re\nimport math\ndef f():\n    g = 1\nN = 1"
    ours = "import re\nimport math\nfrom os import sep as N\ng = math.pi\nr = re.escape(N + '.')\n"
    exec(f"{theirs}\n{names.apart(ours, theirs, 'f')}", found := {})
    assert (found["re"].__name__, found["N"], found["r"], found["g"] > 3) == ("os", 1, r"/\.", True)


COUNTER = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)
        self.register_buffer("calls", torch.zeros(()))
"""


def counter_as_a_graph():
    parts = Parts()
    parts.add("def fused_forward(self, xs, device): return self.layer(*xs) + self.calls.add_(1)")
    model = sources.run(COUNTER, "original").Model()
    original = writer.Original(COUNTER, model, [], [torch.empty(2, 3)])
    forward = writer.Forward(parts, [], {}, set(), tf32=False)
    return writer.subclass(original, forward, devices.named("h100"), "ModelNew", "Model", True)


@pytest.mark.parametrize("change", ["weight", *SWITCHES])
def test_a_graph_is_made_again_when_a_weight_moves_or_a_switch_changes(change, monkeypatch):
    """With CUDA's capture imitated: a replay runs on the tensors that the capture saw."""
    from runtime.capture_on_cpu import Tape

    class Graph:
        made = 0

        def replay(self):
            self.tape.replay()

    @contextlib.contextmanager
    def capturing(graph):
        graph.tape, Graph.made = Tape(), Graph.made + 1
        with graph.tape:
            yield
        for storage, before in graph.tape.found.items():
            storage.copy_(before)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    module = sources.run(counter_as_a_graph(), "written")
    monkeypatch.setattr(module, "check_device", lambda *_, **__: None)
    model, held = module.ModelNew(), []
    with contextlib.ExitStack() as stack:
        for turn in range(1, 8):
            if turn == 4 and change == "weight":
                model.layer.weight.data = torch.randn(3, 3)
            elif turn == 4:
                stack.enter_context(SWITCHES[change]())
            if turn == 7:
                model = copy.deepcopy(model)
            x = torch.randn(2, 3)
            held.append((model(x), model.layer(x) + turn))
    for got, wanted in held:
        torch.testing.assert_close(got, wanted)
    assert Graph.made == 2
