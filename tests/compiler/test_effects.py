"""Writes in place, aliasing and strides: what a caller sees besides the values."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from compiler.agreement import (
    assert_agree,
    assert_like_eager,
    attend,
    compiled,
    fallbacks,
    from_source,
    pair,
)
from torch import nn

# Each is a body over x and y, then what it returns.
EFFECTS = {
    "write to an input": "x.mul_(y.sin()); return x + 1",
    "read before and after a write": "a = x.exp(); x.add_(1); return a + x.exp()",
    "view read after a write": "v = x.t(); a = v * 2; x.zero_(); return a, v + 1",
    "write through a view": "a = x * 2; b = a + 1; a[1:].mul_(3); return a, b, a.sum(0)",
    "write to a base": "a = x * 2; v = a[1]; a.add_(y); return v * 2, v",
    "chain on a temporary": "a = x * 2; b = a.sin(); a += y; a.relu_(); a /= 3; return a, b",
    "result of a write is ignored": "a = x + y; a.clamp_(0, 1); a.masked_fill_(y > 0, 7); return a",
    "two names for one tensor": "a = x + 1; b = a.mul_(2); a.add_(1); return a, b",
    "no-op conversions alias": "a = x + 1; b = a.float().contiguous(); b.mul_(2); return a, b",
    "detach aliases": "a = x + 1; b = a.detach(); a.mul_(2); return b + 1",
    "dropout in eval aliases": "a = x + 1; b = F.dropout(a, 0.5, False); b.neg_(); return a * 2",
    "clone does not alias": "a = x.clone(); a.add_(1); return a, x * 2",
    "reshape that copies": "a = x.t().reshape(-1); a.add_(1); return a, x * 2",
    "reshape that does not": "a = x.reshape(-1); a.add_(1); return a * 2, x * 2",
    "write to a temporary's view": "v = (x * 2).t(); v.add_(1); return v",
    "write to a piece": "a = x * 2; p, q = a.chunk(2); p.add_(1); return q * 2, a + 1",
    "write to the last piece alive": "p, q = (x * 2).chunk(2); p.add_(q); return p",
    "write to one of two results": "a, i = x.max(1); a.add_(1); return a, i",
    "setitem": "a = x * 2; b = a.sum(1); a[0] = y[1]; a[:, 2] = 5; x[1] = a[0]; return a + 1, b",
    "setitem by a mask": "a = x.sin(); a[y > 0] = 0; return a.softmax(-1)",
    "setitem on a fresh one": "b = x.exp(); a = y * 2; a[0] = 1; a[:, 1] = b[:, 0]; return a * b",
    "setitem between readers": "a = x * 2; a[0] = 1; b = a + y; a[1] = 2; return a * b, b",
    "setitem under a view": "a = x * 2; v = a.t(); a[0] = 1; return v + 1, a + 1",
    "setitem, a left view": "a = x * 2; b = a.as_strided((3,), (2,)) + 1; a[0] = 1; return a, b",
    "setitem from itself": "a = x * 2; a[0] = 1; a[1] = a[0] + a[2]; a[3] = 0; return a, a * y",
    "setitem amid writes": "a = x * 2; b = a + 1; a.add_(y); a[0] = 1; a.mul_(2); return a, a + b",
    "setitem with a value read on": "v = x.exp(); a = y * 0; a[:2] = v[2:]; return a * v, v",
    "left write on a fresh tensor": "a = x * 2; b = a.cumsum_(0); a[0] = 1; return a + y, b * 2",
    "copy": "a = x * 2; b = a + 1; y.copy_(b); a.copy_(x[0]); return a, y * 2",
    "swap": "t = x.clone(); x.copy_(y); y.copy_(t); return x - y",
    "out": "a = x * 2; b = a + 1; torch.add(x, y, out=a); return a * 2, b",
    "out into an input": "b = y * 2; torch.mul(x, 3, out=y); return b + y",
    "inplace flag": "a = x - y; b = a * 2; F.relu(a, inplace=True); return a + b",
    "operand is the target": "a = x + 1; a.mul_(a); a.add_(a); return a",
    "shape changed in place": "a = x * 2; b = a + 1; a.t_(); a.unsqueeze_(0); return a * 2, b",
    "read before a reshape": "a = x * 2; b = a.amax(0).sum() + a.sum(); a.t_(); return a + b",
    "square turned in place": "a = x[:, :4] * 2; b = a.sum(0); a.t_(); return a, b",
    "input reshaped in place": "b = x.sum(); x.unsqueeze_(0); return x * b",
    "out that is resized": "a = x.new_zeros(0); b = a.sum(); torch.add(x, y, out=a); return a + b",
    "view of dropout": "a = x + 1; b = F.dropout(a, 0.0).t(); a.neg_(); return b * 2",
    "write to a left result": "a = x.cumsum(0); b = a * 2; a.add_(1); return a, b",
    "write after a left reader": "a = x * 2; b = a.cumsum(0); a.add_(1); return a, b",
    "write after a left view": "a = x * 2; v = a.as_strided((3,), (2,)); a.add_(1); return v * 1",
    "write to a product": "a = x @ y.t(); b = a.amax(); a.mul_(2); return a, b",
    "write in a narrower type": "a = x.half(); a += y; i = (x > 0).int(); i *= 3; return i, a",
    "write that wraps": "a = x.abs().to(torch.uint8); a += (y * 200).long(); return a",
    "write by a wider scalar": "a = x * 2; a *= y[0, 0].double(); return a",
    "comparison in place": "a = x * 2; a.lt_(y); b = y * 2; b.logical_and_(a); return a, b",
    "scatter": "a = x * 0; b = a + 1; a.scatter_(1, y.argmax(1, True), 1.0); return a + b",
    "foreach": "a = x * 2; b = a + y; torch._foreach_add_([a, y], 1.0); return a + y, b",
    "random fill": "a = x * 2; b = a + 1; a.uniform_(2, 2); return a + b",
    "data attribute": "a = x * 2; b = a + 1; a.data.mul_(2); return a + b",
    "equal results are distinct": "return x * 2, x * 2, x.clone(), x + 0",
    "one result twice": "a = x * 2; return a, a, a.view(-1), a[1], a.t(), a.float()",
    "views of inputs": "return x, x.t(), x[1:], y.expand(2, 4, 6), x.contiguous(), x * 2",
    "views of a result": "p, q = (x + y).split(2); return p, q, q.t()",
    "strides follow": "return x.t() * 2, y.t().exp(), x.t().contiguous(), x.t().softmax(0)",
    "copy strides": "return x.t().clone(), x.t().half(), torch.zeros_like(x.t()), x[:, ::2] + 1",
    "strides are read": "a = x.t() * 2; return a.t().view(-1), a.as_strided((4,), (5,)) + 1",
    "view as another type": "a = x * 2; i = a.view(torch.int32); a.add_(1); return i & 255",
}


def effect(name):
    body, results = EFFECTS[name].split("return ")
    return from_source("xy", body.split("; "), [results])


@pytest.mark.parametrize("name", EFFECTS)
def test_mutation_and_aliasing(name):
    assert_like_eager(effect(name), *pair())


STEPS = [
    *("{a} * 0.5 + {b}", "{a}.sin()", "{a}.clone()", "{a} - {b}.mean(0)", "{a}.softmax(-1)"),
    *("attend({a}, {b}, {a})", "attend({b}, {a}, {b})", "{a}.cumsum(0) / 9", "{a} @ {b} / 24"),
    *("{a}.t()", "{a}[:]", "{a}.contiguous()", "{a}.detach()", "{a}.unflatten(0, (1, -1))[0]"),
    *("{a}.as_strided({a}.shape, {a}.stride())", "{a}.split(99)[0]", "F.dropout({a}, 0.0)"),
    *("{a}.add_({b}.cos())", "{a}.mul_(0.7)", "{a}.tanh_()", "{a}.copy_({b} * 0.9)"),
    *("{a}.triu_()", "{a}.cumsum_(1).div_(9)", "({a}[1].add_(1), {a})[1]"),
    *("assigned({a}, 1, 0.5)", "assigned({a}, slice(2, 9), {b}[4:11] * 0.5)"),
]


def assigned(x, where, value):
    x[where] = value
    return x


HELPERS = {"attend": attend, "assigned": assigned}


@pytest.mark.parametrize("seed", range(12))
def test_random_writes_and_views(seed, monkeypatch):
    # Odd seeds claim only what Inductor would be denied, and leave the other writes in the graph.
    monkeypatch.setattr("warpsmith.compiler.backend._inductor", lambda module, _: module.forward)
    rng = random.Random(seed)
    names, lines = ["x", "y"], []
    for n in range(12):
        step = rng.choice(STEPS).format(a=rng.choice(names[-3:]), b=rng.choice(names))
        lines.append(f"t{n} = {step}")
        names.append(f"t{n}")
    function = from_source("xy", lines, [names[-1], *rng.sample(names, 2)], **HELPERS)
    inputs = torch.randn(24, 24), torch.randn(24, 24)
    rest = ["aten", "inductor"][seed % 2]
    assert_like_eager(function, *inputs, rest=rest, narrowest=torch.float32)


def test_writes_to_a_temporary_stay_inside_one_region(device):
    def function(q, k, v):
        scores = q @ k.mT
        scores *= 0.25
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu_(1), -torch.inf)
        return scores.softmax(-1) @ v

    inputs = torch.randn(3, 2, 150, 16, device=device).unbind()
    backend = assert_like_eager(function, *inputs, emitter="triton", narrowest=torch.float32)
    assert len(backend.regions) == 1 and not backend.left and not fallbacks(backend)


@pytest.mark.parametrize("training", [False, True])
def test_a_bias_built_by_assignments_leaves_attention_in_one_region(training, device):
    def function(q, k, v, edge):
        scores = q @ k.mT * 0.25
        bias = q.new_zeros(150, 150)
        bias[:70, 70:] = -100
        bias[-1] = edge
        return (scores + bias).softmax(-1) @ v

    def outcome(run, dtype):
        given = [x.to(dtype).requires_grad_(training) for x in copy.deepcopy(inputs)]
        out = run(*given)
        return [out, *torch.autograd.grad(out.square().sum(), given)] if training else [out]

    inputs = [*torch.randn(3, 2, 150, 16, device=device), torch.randn(150, device=device)]
    fast, backend = compiled(function, "torch" if training and device == "cpu" else "triton")
    runs = (fast, torch.float32), (function, torch.float32), (function, torch.float64)
    assert_agree(*(outcome(*run) for run in runs))
    assert sum("tile by tile" in region.why for region in backend.regions) == 1
    assert not backend.left and not fallbacks(backend)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:], lambda x: x[0]])
def test_inputs_that_share_memory(view):
    def function(x, y):
        before = y * 2
        x.add_(1)
        return before, y * 2

    x = torch.randn(4, 6)
    eager = x.clone()
    got = compiled(function)[0](x, view(x))
    torch.testing.assert_close((got, x), (function(eager, view(eager)), eager))


def test_buffers_advance_as_in_eager():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(6)
            self.other = nn.InstanceNorm1d(4, track_running_stats=True)
            self.register_buffer("total", torch.zeros(6))

        def forward(self, x):
            before = self.total * 2 + self.norm.running_mean, self.other.running_mean * 2
            self.total += self.norm(x).square().sum(0)
            after = self.other(x[None]).sum(-1) + self.other.running_mean
            return before[0] + self.total + self.norm.running_mean, before[1] + after

    model = Model()
    eager = copy.deepcopy(model)
    fast, backend = compiled(model)
    with torch.no_grad():
        for x in torch.randn(3, 4, 6):
            torch.testing.assert_close(fast(x), eager(x))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert backend.regions


def test_an_embedding_that_renormalises_its_table():
    def function(table, ids):
        before = table * 2
        return F.embedding(ids, table, max_norm=1.0) * 2, before + table

    assert_like_eager(function, torch.randn(5, 6), torch.tensor([1, 3]))


def test_channels_last_is_kept():
    x = torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)

    def function(x):
        return x.relu(), x.softmax(1), torch.cat([x, x], 1), F.pad(x, (1, 1)), x.contiguous()

    assert not assert_like_eager(function, x).left
