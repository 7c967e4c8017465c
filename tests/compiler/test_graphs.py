"""Whole graphs: modes, gradients, sizes and whatever stands between the regions."""

import pickle
import runpy

import pytest
import torch
import torch.nn.functional as F
from compiler.agreement import assert_agree, assert_like_eager, attend, compiled, fallbacks, pair
from derivative import gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

from warpsmith.base.errors import InputError
from warpsmith.compiler.backend import Backend
from warpsmith.compiler.frontend.fx_tools import compile_afresh
from warpsmith.compiler.frontend.rules import RULES, read
from warpsmith.compiler.ir import build
from warpsmith.compiler.kernel import Kernel


def fuses_products(backend):
    return [region for region in backend.regions if "without storing" in region.why]


def test_row_statistics_that_two_regions_need():
    def function(scores, v, other):
        out = scores.softmax(-1) @ v
        return ((out.abs() + 1).log().softmax(-1) * other).amax(-1), out * 2

    inputs = torch.randn(3, 2, 5, 3), torch.randn(3, 1, 3, 19), torch.randn(3, 2, 5, 19)
    assert not assert_like_eager(function, *inputs, narrowest=torch.float32).left


def test_a_result_that_is_also_gathered_from():
    def function(q, k, v, y):
        out = (q @ k.mT * 0.3).tanh() @ v
        return (out.index_select(0, torch.arange(1).add(1).fmod(1)) + y) * 2, out * 2

    inputs = *torch.randn(2, 1, 1, 12, 12), torch.randn(12, 37), torch.randn(1, 12, 37)
    assert not assert_like_eager(function, *inputs, narrowest=torch.float32).left


def test_random_draws_keep_their_order():
    def function(x):
        torch.rand(3)
        return F.alpha_dropout(x * 2, 0.5, True) + torch.randn_like(x), x + torch.rand(6)

    x, results = torch.randn(4, 6), []
    for run in (compiled(function)[0], function):
        torch.manual_seed(1)
        results.append(run(x))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside, device):
    def function(q, k, v):
        with torch.autocast(device, torch.bfloat16, enabled=inside):
            first = attend(q, k, v)
        return first, attend(q, k, v), first + q

    inputs = torch.randn(3, 2, 150, 16, device=device).unbind()
    fast, backend = compiled(function, "triton")
    truth = function(*(x.double() for x in inputs))
    with torch.autocast(device, torch.bfloat16, enabled=not inside):
        assert_agree(fast(*inputs), function(*inputs), truth, torch.bfloat16)
    assert len(fuses_products(backend)) == 2 and not fallbacks(backend)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("inside", [False, True])
def test_without_gradients_parameters_are_compiled(mode, inside):
    layer = nn.Linear(6, 6)

    def plain(x):
        return layer(x).softmax(-1) * 2

    function = mode()(plain) if inside else plain
    fast, backend = compiled(lambda x: function(x))
    x = torch.randn(4, 6)
    with torch.enable_grad() if inside else mode():
        got, eager = fast(x), function(x)
    torch.testing.assert_close(got, eager)
    assert (got.requires_grad, got.is_inference()) == (False, eager.is_inference())
    assert backend.regions


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.softmax(-1)

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


def partly_frozen(x, y):
    with torch.no_grad():
        scale = x.softmax(-1)
    return x * scale + y.sin()


def made_inside(x, y):
    leaf = (y * 2).requires_grad_()
    return leaf.softmax(-1) * x


def written_into(x, y):
    out = y * 2
    out[1:] += x[1:].sin()
    return out.detach() + out


WITH_GRADIENTS = {
    "plain": lambda x, y: attend(x, y, y),
    "custom backward": lambda x, y: Reversed.apply(x * 2) * y,
    "checkpoint": lambda x, y: checkpoint(attend, x, y, y, use_reentrant=False) * 2,
    "partly frozen": partly_frozen,
    "made inside": made_inside,
    "grad": lambda x, y: torch.func.grad(lambda a: (a.softmax(-1) * y).sum())(x * 2) + y,
    "written into": written_into,
    "cond": lambda x, y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (x * 2,)) * y,
}


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_gradients_are_eagers(name):
    function = WITH_GRADIENTS[name]
    x, y = pair()
    x.requires_grad_()
    results = [run(x, y) for run in (compiled(function)[0], function)]
    torch.testing.assert_close(*[(r, torch.autograd.grad(r.square().sum(), x)) for r in results])


def test_a_result_that_becomes_a_leaf():
    def function(x):
        leaf = x.softmax(-1)
        leaf.requires_grad_()
        return leaf, torch.zeros(3, requires_grad=True)

    assert all(leaf.requires_grad for leaf in compiled(function)[0](torch.randn(4, 6)))


@torch.library.custom_op("warpsmith_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("warpsmith_tests::exp", mutates_args=["x"])
def cleared(x: torch.Tensor) -> None:
    x.zero_()


doubled.register_fake(torch.empty_like)


def with_a_break(x, y):
    a = x.softmax(-1)
    torch._dynamo.graph_break()
    return a * y if a.sum() > 0 else a - y


def with_a_custom_write(x, y):
    a = x * 2
    b = a + y
    cleared(a)
    return a + b


def with_a_loop(x, y):
    def step(n, value):
        return n + 1, value.sin()

    return torch.while_loop(lambda n, _: n < 3, step, (torch.tensor(0), x * 2))[1] + y


FOREIGN = {
    "graph break": with_a_break,
    "no rule": lambda x, y: (x * 2).logcumsumexp(0).softmax(-1).sort().values + y,
    "several results": lambda x, y: (x + y).topk(2).indices * 2,
    "convolution": lambda x, y: F.conv1d((x * 2)[None], y[None, :, :3]).relu(),
    "custom": lambda x, y: doubled(x.sin()) + y,
    "custom write": with_a_custom_write,
    "custom backward": lambda x, y: Reversed.apply(x * 2) * y,
    "checkpoint": lambda x, y: checkpoint(attend, x * 2, y, y, use_reentrant=False) * 2,
    "cond": lambda x, y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (x * 2,)) * y,
    "while": with_a_loop,
    "vmap": lambda x, y: torch.vmap(lambda a, b: a.softmax(0) @ b)(x * 2, y) + 1,
    "jvp": lambda x, y: torch.func.jvp(lambda a: a.sin() * 2, (x * 2,), (y,))[1] + y,
    "complex": lambda x, y: torch.fft.fft(x * 2).abs() + torch.complex(x, y).conj().imag,
    "float8": lambda x, y: (x * 2).to(torch.float8_e4m3fn).float() + y,
    "sparse": lambda x, y: (x * 2).to_sparse().to_dense() + y,
    "mask as an index": lambda x, y: (x * 2)[y > 0].exp(),
    "item": lambda x, y: x * (y > 0).sum().item() + x.new_ones(y.argmax().item() + 1).sum(),
    "literal": lambda x, y: x[:, [0, 2]] * torch.tensor([2.0, 3.0]) + y[:, :2],
    "empty": lambda x, y: torch.empty_like(x).fill_(2) * y,
    "numpy": lambda x, y: torch.from_numpy((x * 2).numpy().cumsum(0)) + y,
    "meta": lambda x, y: x * torch.ones(3, device="meta").numel() + y,
    "norm of one": lambda x, y: (x * 2)[:, :1].norm(3, -1).exp(),
    "many pieces": lambda x, y: torch.cat([x + n for n in range(11)]) * 2,
    "list of results": lambda x, y: torch.stack(torch.broadcast_tensors(x[0], y)[::-1]) * 2,
    "slice of results": lambda x, y: torch.cat((x * 2).split(1)[1:3]) + y[:2],
    "assertion": lambda x, y: (torch._assert_async((x * 0 == 0).all()), x + y)[1],
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_foreign_operation_only_ends_a_region(name):
    assert assert_like_eager(FOREIGN[name], *pair(), narrowest=torch.float32).regions


@pytest.mark.parametrize("name", ["mask as an index", "item"])
def test_sizes_that_depend_on_data(name):
    captured = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    with torch._dynamo.config.patch(captured):
        assert assert_like_eager(FOREIGN[name], *pair(), fullgraph=True).regions


def test_what_is_left_is_named_with_its_line():
    backend = assert_like_eager(lambda x, y: (x * 2).logcumsumexp(0) + y, *pair())
    (left,) = backend.left
    assert left.operation == "logcumsumexp"
    assert left.reason == "logcumsumexp: the compiler has no rule for it"
    assert left.source.startswith("test_graphs.py:")
    assert len(backend.regions) == 2


def test_the_users_line_is_cited_from_a_folder_named_torch(tmp_path):
    path = tmp_path / "torch" / "mine.py"
    path.parent.mkdir()
    path.write_text("import torch\ndef run(x):\n    return torch.nn.functional.normalize(x)\n")
    run = runpy.run_path(str(path), run_name=__name__)["run"]
    fast, backend = compiled(lambda x: run(x))
    fast(torch.randn(4, 6))
    assert [region.sources for region in backend.regions] == [["mine.py:3"]]


def test_a_model_that_is_all_pytorchs_cites_no_line():
    backend = Backend()
    compile_afresh(nn.LayerNorm(6), backend)(torch.randn(4, 6))
    assert [region.sources for region in backend.regions] == [[]]


def test_math_that_goes_through_pytorch_cites_its_own_lines():
    kernel = Kernel("E[i,j] = exp(X[i,j])\n\nS[i] = sum[j](E[i,j])", file="folder/rows.ws")
    fast, backend = compiled(pickle.loads(pickle.dumps(kernel.reference)), fullgraph=True)
    x = torch.randn(4, 6)
    torch.testing.assert_close(fast(X=x), x.exp().sum(1))
    assert [region.sources for region in backend.regions] == [["rows.ws:1", "rows.ws:3"]]


def test_one_rule_is_all_that_an_operation_needs(monkeypatch):
    def cross(call, a, b, dim):
        def element(row, i):
            j, k = (build.apply("mod", build.add(i, n), 3) for n in (1, 2))
            terms = (build.mul(read(a, [row, p]), read(b, [row, q])) for p, q in ((j, k), (k, j)))
            return build.sub(*terms)

        return call.define(element)

    monkeypatch.setitem(RULES, "linalg_cross", cross)
    inputs = gradients.drawn((5, 3), (5, 3), dtype=torch.float32)
    fast, backend = compiled(function := lambda a, b: torch.linalg.cross(a, b) * 2)
    torch.testing.assert_close(gradients.step(fast, inputs), gradients.step(function, inputs))
    assert len(backend.regions) == 1 and not backend.left


def test_an_index_out_of_range_is_an_error():
    fast, _ = compiled(lambda table, ids: F.embedding(ids, table).sum(-1))
    with pytest.raises(IndexError, match="out of range"):
        fast(torch.randn(5, 6), torch.tensor([1, 5]))


@pytest.mark.parametrize("emitter", ["torch", "triton"])
def test_new_lengths_need_no_new_graph_or_kernel(emitter, device):
    def function(q, k, v):
        rows, columns = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
        seen = columns <= rows[:, None] + (k.shape[-2] - q.shape[-2])
        return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~seen, -torch.inf).softmax(-1) @ v

    fast, backend = compiled(function, emitter, dynamic=True)
    sources = []
    for queries, keys in ((70, 150), (90, 131), (133, 210)):
        inputs = [torch.randn(2, n, 16, device=device) for n in (queries, keys, keys)]
        assert_like_eager(function, *inputs, fast=fast, narrowest=torch.float32)
        sources.append({kernel.source for r in backend.regions for kernel in r.kernels()})
    assert backend.graphs == 1 and not backend.left
    assert sources[0] == sources[-1]


NUMBERS = {
    "int operand": (
        lambda x, n: (x * n + n // 2, x.long() % (n or 1), x > n),
        [3, 5, -2, 0, 2**40],
    ),
    "int position": (lambda x, n: (x[n:] * 2, x[n] + 1, x.tril(n), x.roll(n, 1)), [2, 3, -1, 0]),
    "int size": (lambda x, n: (x.repeat(n, 1), F.pad(x, (n, 0)), x.new_ones(n) / n), [2, 5, 1, 7]),
    "int dimension": (lambda x, n: (x.softmax(n), x.sum(n), x.transpose(0, n) * 2), [0, 1, -1, -2]),
    "int exponent": (lambda x, n: (x**n, x.norm(n, 1), x.var(1, correction=n)), [2, 3, 5, 1]),
    "float operand": (lambda x, s: (x * s, x.add(x, alpha=s), x > s / 2), [0.5, 0.25, -3.0, 1e-3]),
    "float setting": (lambda x, s: (F.layer_norm(x, [6], eps=s), F.elu(x, s)), [0.5, 0.25, 2.0]),
    "float as data": (lambda x, s: (x.clamp(max=s), x.new_full([2], s) + 1), [0.5, 0.25, 2.0]),
    "changing type": (lambda x, s: x.int() * s, [2, 2.5, True, 3, 1.5]),
}


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", NUMBERS)
def test_numbers_that_change_between_calls(name, dynamic):
    function, numbers = NUMBERS[name]
    fast, backend = compiled(function, dynamic=dynamic, fullgraph=True)
    for number in numbers:
        assert_like_eager(function, torch.randn(4, 6), number, fast=fast, narrowest=torch.float32)
    assert backend.regions


def test_a_float_that_always_changes_does_not_always_recompile():
    def function(x, temperature):
        return (x / temperature).softmax(-1)

    fast, backend = compiled(function, fullgraph=True)
    for step in range(1, 13):
        assert_like_eager(function, torch.randn(4, 6), 1 + step / 7, fast=fast)
    assert backend.graphs <= 5 and backend.regions


def test_sizes_are_returned_as_numbers():
    def function(x):
        y = torch.cat([x, x]) * 2
        return y.shape[0] + 1, y.shape, y.numel() / 4, y.stride(0), y.sum(0)

    fast, backend = compiled(function, dynamic=True)
    for x in (torch.randn(4, 6), torch.randn(7, 5)):
        torch.testing.assert_close(fast(x), function(x))
    assert backend.graphs == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"rst": "aten"}}, "no option 'rst': its options are rest, emitter"),
        ({"options": {"rest": "eager"}}, "rest='eager' is unknown: use 'inductor' or 'aten'"),
        ({"options": {"emitter": 3}}, "emitter=3 is unknown"),
        ({"options": {"tune_seconds": -1}}, "tune_seconds=-1 must be a number, 0 or more"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
    ],
)
def test_bad_options(settings, message):
    with pytest.raises(Exception, match=message) as caught:
        torch.compile(lambda x: x * 2, backend="warpsmith", **settings)(torch.ones(3))
    assert isinstance(getattr(caught.value, "inner_exception", caught.value), InputError)


def test_the_backend_is_found_by_name():
    fast = torch.compile(attend, backend="warpsmith", options={"rest": "aten"})
    assert_like_eager(attend, *torch.randn(3, 9, 8).unbind(), fast=fast, narrowest=torch.float32)


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_compiles_the_rest(dynamic, device):
    def function(q, k, v):
        out = attend(q, k, v)
        v.add_(out)
        return out.transpose(0, 1)

    emitter = {"cpu": "torch", "cuda": "triton"}[device]
    fast, backend = compiled(function, emitter, rest="inductor", dynamic=dynamic)
    for length in (300, 410)[: 1 + dynamic]:
        inputs = [torch.randn(2, length, 16, device=device) for _ in range(3)]
        assert_like_eager(function, *inputs, fast=fast, narrowest=torch.float32)
    assert backend.graphs == len(backend.regions) == len(fuses_products(backend)) == 1


@pytest.mark.slow
def test_inductor_keeps_the_factor_of_a_sum_with_a_product():
    def function(a, b, c, rate):
        inner = checkpoint(lambda: (c @ b).add(a, alpha=-2), use_reentrant=False)
        return torch.add(a, b @ c, alpha=3), a.clone().add_(b @ a, alpha=rate), inner

    fast, _ = compiled(function, rest="inductor")
    for rate in (0.5, 0.25):
        inputs = *torch.randn(3, 8, 8), rate
        torch.testing.assert_close(fast(*inputs), function(*inputs))
