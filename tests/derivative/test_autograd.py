"""Regions under all that autograd lets a user do, against eager in float64."""

import functools
import gc
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from compiler.agreement import attend, compiled, disagreement
from torch.autograd import forward_ad, grad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from warpsmith.base.errors import InputError
from warpsmith.compiler.backend import watch_regions
from warpsmith.compiler.kernel import kernel

RESTS = ["aten", pytest.param("inductor", marks=pytest.mark.slow)]
ATTENTION = """
    E[i,j] = exp(sum[d](Q[i,d] * K[j,d]) * 0.25)
    O[i,e] = sum[j](E[i,j] / sum[l](E[i,l]) * V[j,e])
"""


def leaves(length=70, dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(length, 8, dtype=dtype, device=device).requires_grad_() for _ in "qkv"]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, seed):
        return seed * -3


def hooked(q, k, v):
    scores = q @ k.mT
    scores.register_hook(lambda seed: seed * 5)
    return scores.softmax(-1) @ v


def partly_without_grad(q, k, v):
    scores = q @ k.mT
    with torch.no_grad():
        peak = scores.amax(-1, keepdim=True)
    return (scores - peak).exp() @ v


def written_without_grad(q, k, v):
    scores = q @ k.mT
    with torch.no_grad():
        scores.clamp_(-1, 1)
    return scores.softmax(-1) @ v


def written_through_data(q, k, v):
    scores = q @ k.mT
    scores.data.mul_(0.5)
    return scores.softmax(-1) @ v


def written_through_detach(q, k, v):
    scores = q @ k.mT
    scores.detach().mul_(0.5)
    return scores.softmax(-1) @ v


def detached_then_written(q, k, v):
    scores = (q @ k.mT).detach()
    scores += q[:, :1] * k[:, 1]
    return scores.softmax(-1) @ v


def made_without_grad_then_written(q, k, v):
    with torch.no_grad():
        own = q.sin()
    return attend(own.mul_(k), k, v)


def overwritten(q, k, v):
    scores = q @ k.mT
    scores[:, :3] = v[:, :3]
    return scores.softmax(-1) @ v


def straight_through(q, k, v):
    soft = (q @ k.mT).softmax(-1)
    return ((soft > 0.05).to(soft) - soft.detach() + soft) @ v


def input_written_later(q, k, v):
    own = q * 1
    result = attend(own + 1, k, v)
    return result + own.mul_(3)


def input_assigned_to_later(q, k, v):
    bias = q[:, 0].sort()[0]
    result = (q @ k.mT + bias).softmax(-1) @ v
    bias[0] = 3
    return result + bias[:, None]


def input_written_among_others(q, k, v):
    bias, other = q[:, 0].sort()[0], k[:, 0].sort()[0]
    result = (q @ k.mT + bias).softmax(-1) @ v
    torch._foreach_add_([bias, other], 3)
    return result + (bias * other)[:, None]


def result_assigned_to(q, k, v):
    result = attend(q, k, v)
    result[q[:, 0] > 0] = 0
    return result


def result_added_to_later(q, k, v):
    result = attend(q, k, v)
    return result.add_(k.sort(0)[0]).mT.add_(v.mT)


GRAPHS = {
    "detach": lambda q, k, v: attend(q, k.detach(), v) + attend(q.detach(), k, v.detach()),
    "data": lambda q, k, v: attend(q.data * q, k, v),
    "detached peak": lambda q, k, v: ((s := q @ k.mT) - s.amax(-1, True).detach()).exp() @ v,
    "detached sum": lambda q, k, v: ((e := (q @ k.mT).exp()) / e.sum(-1, True).detach()) @ v,
    "detached terms": lambda q, k, v: ((e := (q @ k.mT).exp()).detach() / e.sum(-1, True)) @ v,
    "half detached": lambda q, k, v: ((s := q @ k.mT).softmax(-1) * s.detach().softmax(-1)) @ v,
    "a function": lambda q, k, v: Reversed.apply(q @ k.mT).softmax(-1) @ v,
    "a function before": lambda q, k, v: attend(Reversed.apply(q), k, v),
    "a checkpoint": lambda q, k, v: checkpoint(attend, q.sin(), k, v, use_reentrant=False).tanh(),
    "a reentrant checkpoint": lambda q, k, v: checkpoint(attend, q, k, v, use_reentrant=True) * 2,
    "data, then written": lambda q, k, v: (q @ k.mT).data.add_(q[:, :1] * k[:, 1]).softmax(-1) @ v,
    "copied, then written": lambda q, k, v: attend(torch.tensor(q).mul_(k), k, v),
    "steps alone": lambda q, k, v: (q @ k.mT).floor() @ v.sign(),
    "constants like it": lambda q, k, v: attend(q + torch.ones_like(q), k, v * v.new_ones(8)),
} | {
    function.__name__.replace("_", " "): function
    for function in (
        hooked, partly_without_grad, written_without_grad, written_through_data,
        written_through_detach, detached_then_written, overwritten, straight_through,
        input_written_later, made_without_grad_then_written, input_assigned_to_later,
        input_written_among_others, result_assigned_to, result_added_to_later,
    )
}  # fmt: skip


def plain_use(run, q, k, v):
    run(q, k, v).sin().sum().backward()
    return q.grad, k.grad, v.grad


def assert_like_eager(use, fast, function=attend, length=70):
    torch.testing.assert_close(use(fast, *leaves(length)), use(function, *leaves(length)))


@pytest.mark.parametrize("rest", RESTS)
@pytest.mark.parametrize("name", GRAPHS)
def test_inside_a_graph(name, rest):
    assert_like_eager(plain_use, compiled(GRAPHS[name], rest=rest)[0], GRAPHS[name])


def subsets(run, *inputs):
    found = []
    for wanted in ((0,), (2,), (1, 2)):
        given = [x if n in wanted else x.detach() for n, x in enumerate(inputs)]
        found += grad(run(*given).sum(), [inputs[n] for n in wanted])
    return found


def one_tensor_twice(run, q, k, v):
    return grad(run(q, q, q).square().sum() + run(k, k[:], k * 2).sum(), (q, k))


def backward_twice(run, q, k, v):
    result = run(q, k, v)
    result.sum().backward(retain_graph=True)
    result.backward(v.detach())
    return q.grad, k.grad, v.grad


def hooks(run, q, k, v):
    q.register_hook(lambda seed: seed * 2)
    result = run(q, k, v)
    result.register_hook(torch.sin)
    result.retain_grad()
    result.square().sum().backward()
    return q.grad, k.grad, result.grad


def saved_elsewhere(run, q, k, v):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        result = run(q, k, v)
    return grad(result.square().sum(), (q, k, v))


def result_written(run, q, k, v):
    return grad(run(q, k, v).mul_(3).relu_().square().sum(), (q, k, v))


def result_written_through_data(run, q, k, v):
    result = run(q, k, v)
    result.detach().zero_()
    return grad(result.sum(), (q, k, v))


def seed_left_alone(run, q, k, v):
    seed = torch.ones_like(q)
    run(q, k, v).backward(seed)
    run(q, k, v).backward(seed)
    return seed, q.grad, k.grad, v.grad


def checkpointed(run, q, k, v):
    for reentrant in (False, True):
        checkpoint(run, q, k, v, use_reentrant=reentrant).square().sum().backward()
    return q.grad, k.grad, v.grad


def checkpointed_and_written(run, q, k, v):
    result = checkpoint(lambda *x: run(*x).mul_(2).sin(), q, k, v, use_reentrant=False)
    return grad(result.sum(), (q, k, v))


def few_rows(run, q, k, v):
    found = []
    for rows, keys in ((1, 70), (70, 1), (0, 70), (70, 0), (2, 3), (69, 68)):
        found += grad(run(q[:rows], k[:keys], v[:keys]).sin().sum(), (q, k, v))
    return found


def second_derivative(run, q, k, v):
    first = grad(run(q, k, v).square().sum(), (q, k), create_graph=True)
    return grad(sum(x.square().sum() for x in first), (q, k, v))


def batched_seeds(run, q, k, v):
    return grad(run(q, k, v), q, torch.stack([k, v]).detach(), is_grads_batched=True)


def forward_mode(run, q, k, v):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q.detach(), v.detach())
        return forward_ad.unpack_dual(run(dual, k.detach(), v.detach())).tangent


def func_grad(run, q, k, v):
    return torch.func.grad(lambda x: run(x, k, v).square().sum())(q)


def func_vmap(run, q, k, v):
    return torch.func.vmap(lambda x: run(x, k.detach(), v.detach()))(torch.stack([q, k]).detach())


def func_jvp(run, q, k, v):
    return torch.func.jvp(lambda x: run(x, k.detach(), v.detach()), (q.detach(),), (v.detach(),))


USES = [subsets, one_tensor_twice, backward_twice, hooks, saved_elsewhere, seed_left_alone]
USES += [checkpointed, few_rows, func_grad, func_vmap, func_jvp]
# A graph that Inductor compiled refuses these, or does not see them.
REFUSED = {
    result_written: "modified by an inplace operation",
    result_written_through_data: "modified by an inplace operation",
    checkpointed_and_written: "modified by an inplace operation",
    second_derivative: "double backward|create_graph=False",
    batched_seeds: "Batching rule not implemented",
}
UNSEEN = [forward_mode]


def entry(way):
    if way == "kernel":
        made = kernel(ATTENTION)
        return lambda q, k, v: made(Q=q, K=k, V=v)
    return compiled(attend, rest=way)[0]


@pytest.mark.parametrize("way", ["kernel", pytest.param("aten", marks=pytest.mark.slow)])
@pytest.mark.parametrize("use", [*USES, *REFUSED, *UNSEEN])
def test_around_a_call(use, way):
    assert_like_eager(use, entry(way))


@pytest.mark.slow
@pytest.mark.parametrize("use", [*USES, *REFUSED])
def test_around_a_graph_of_inductors(use):
    errors = RuntimeError, InputError
    refusal = pytest.raises(errors, match=REFUSED[use]) if use in REFUSED else nullcontext()
    # A cached backward that reuses its buffers would refuse to run twice.
    with torch._functorch.config.patch(donated_buffer=False), refusal:
        assert_like_eager(use, entry("inductor"))


@pytest.mark.slow
def test_a_write_to_a_view_of_a_result_is_refused_only_where_backward_reads_it():
    def function(q, k, v):
        return attend(q, k, v).mT, attend(k, q, v).sin().mT

    def written(n, run, *inputs):
        results = run(*inputs)
        results[n].mul_(3)
        return grad(sum(results).square().sum(), inputs)

    fast, _ = compiled(function, rest="inductor")
    assert_like_eager(functools.partial(written, 1), fast, function)
    with pytest.raises(InputError, match="write to a copy instead"):
        written(0, fast, *leaves())
    # Once its gradient is taken, it is an input like any other.
    q, k, v = leaves()
    later = fast(q, k, v)[0].detach().mul_(3).mT
    assert_like_eager(
        lambda run, _, k, v: written(1, lambda *x: run(later, *x), k, v), fast, function
    )


@pytest.mark.parametrize("rest", RESTS)
@pytest.mark.parametrize("use", [func_grad, func_vmap, func_jvp])
def test_a_transform_inside_a_graph(use, rest):
    fast = compiled(lambda *x: use(attend, *x), rest=rest)[0]
    torch.testing.assert_close(fast(*leaves()), use(attend, *leaves()))


@pytest.mark.parametrize("way", ["kernel", *RESTS])
def test_an_input_that_is_written_before_backward_is_an_error(way):
    q, k, v = leaves()
    result = entry(way)(q, own := k * 1, v)
    own.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("rest", RESTS)
def test_an_input_that_is_only_read_detached_stays_out_of_the_graph(rest):
    def function(state, frozen, v):
        return attend(state.detach(), frozen.cos().detach() * (frozen > 0), v)

    def use(run, state, frozen, v):
        # Each backward pass frees the graph behind the next one's state.
        state = state.tanh()
        for _ in range(2):
            state = run(state, frozen, v).tanh()
            state.sum().backward()
        assert frozen.grad is None  # with zeros, an optimiser would decay it
        return v.grad

    fast, backend = compiled(function, rest=rest)
    assert_like_eager(use, fast, function)
    assert backend.regions


@pytest.mark.parametrize("rest", RESTS)
def test_unused_outputs(rest):
    def function(q, k, v):
        scores = q @ k.mT
        return scores.softmax(-1) @ v, scores.logsumexp(-1), scores.argmax(-1)

    def use(run, q, k, v):
        return [grad(run(q, k, v)[n].sin().sum(), (q, k)) for n in (0, 1)]

    assert_like_eager(use, compiled(function, rest=rest)[0], function)


@pytest.mark.parametrize("rest", RESTS)
@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside, rest):
    def function(q, k, v):
        with torch.autocast("cpu", torch.bfloat16, enabled=inside or outside):
            return F.layer_norm(attend(q, k, v), [8]).float()

    found = []
    for run, dtype in (
        (compiled(function, None, rest)[0], None),
        (function, None),
        (function, torch.float64),
    ):
        inputs = [x.detach().to(dtype).requires_grad_() for x in leaves(70, torch.float32)]
        outside = not inside
        with torch.autocast("cpu", torch.bfloat16, enabled=outside):
            found.append(grad(run(*inputs).sin().sum(), inputs))
    assert not [why for three in zip(*found) if (why := disagreement(*three, torch.bfloat16))]


@pytest.mark.parametrize("rest", RESTS)
@pytest.mark.parametrize("inside", [False, True])
def test_a_checkpoint_frees_what_regions_save(inside, rest):
    def layers(x, k, v):
        for _ in range(3):
            x = attend(x, k, v)
        return x

    def held(function):
        made = []
        with watch_regions(
            lambda _, args: made.extend(StorageWeakRef(x.untyped_storage()) for x in args)
        ):
            result = function(*inputs)
        gc.collect()
        given = {StorageWeakRef(x.untyped_storage()).cdata for x in inputs}
        alive = {x.cdata for x in made if not x.expired()} - given
        torch.testing.assert_close(grad(result.sum(), inputs), grad(layers(*inputs).sum(), inputs))
        return len(alive)

    def through(body):
        return lambda *x: checkpoint(body, *x, use_reentrant=False)

    inputs, fast = leaves(), compiled(layers, rest=rest)[0]
    assert held(fast) > 0
    assert held(compiled(through(layers), rest=rest)[0] if inside else through(fast)) == 0


def test_a_result_of_no_terms_still_has_a_gradient():
    q, k, v = leaves()
    (gradient,) = grad(entry("aten")(q, k[:0], v[:0]).sum(), q)
    assert not gradient.any()


def test_backward_frees_what_was_saved():
    q, k, v = leaves()
    result = entry("aten")(own := q * 2, k, v)
    memory = StorageWeakRef(own.untyped_storage())
    del own
    assert not memory.expired()
    result.sum().backward()
    assert memory.expired()


def test_gradients_repeat_bit_for_bit(device):
    def function(q, k, v):
        return F.cross_entropy(attend(q, k, v) @ k.mT, torch.arange(len(q), device=q.device))

    inputs = leaves(2000 if device == "cuda" else 200, torch.float32, device)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        fast = compiled(function, None)[0]
        first, *others = (grad(fast(*inputs), inputs) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(
        torch.equal(a, b) and a.isfinite().all() for run in others for a, b in zip(first, run)
    )
