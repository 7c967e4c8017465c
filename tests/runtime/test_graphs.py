"""A function that replays graphs of itself does what the function does."""

import contextlib
import random
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from switches import SWITCHES
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from warpsmith import InputError
from warpsmith.runtime import capture, graph_call, graphs
from warpsmith.runtime.graphs import Graphed, Graphs


@pytest.fixture(params=["one stream", "streams"])
def graphed(request, graph_device):
    """Makes (the function as graphs, their owner). Tensors are made on the device meanwhile."""

    def make(function, weights=(), hurry=True):
        owner = Graphs(branch=request.param == "streams")
        owner.hurry = hurry
        return Graphed(function, graph_device, weights, owner), owner

    torch.set_default_device(graph_device if graph_device.type == "cuda" else None)
    yield make
    torch.set_default_device(None)


def branches(x, w):
    parts = [torch.tanh((x * scale) @ w).sin() @ w for scale in (0.5, 1.0, 2.0)]
    return torch.cat(parts, -1), parts[0].sum() + parts[2].amax()


def test_results_are_never_overwritten(graphed):
    fast, owner = graphed(branches, weights=[1])
    w, xs = torch.randn(64, 64) / 8, torch.randn(6, 32, 64)
    assert_close([list(fast(x, w)) for x in xs], [list(branches(x, w)) for x in xs])
    assert (owner.plain, owner.replayed) == (1, 5)
    assert (owner.replays[0].streams > 1) == owner.branch


def test_many_arguments_and_results_of_all_kinds(graphed):
    def mixed(*xs):
        return [x * n for x in xs for n in range(3)]

    fast, owner = graphed(mixed)
    for _ in range(3):
        xs = [torch.randn(5), torch.randn(70, 70), torch.randn(3, 4).t(), torch.randint(9, [6])]
        xs += [torch.randn(2).half().expand(3, 2), torch.rand(4) > 0.5]
        assert_close(list(fast(*xs)), mixed(*xs), rtol=0, atol=0, check_stride=True)
    assert owner.replayed == 2


def test_a_weight_may_change_and_move(graphed):
    fast, owner = graphed(lambda x, w: [x @ w], weights=[1])
    x, ws = torch.randn(4, 8), [torch.randn(8, 8) for _ in range(6)]
    for w in ws:
        for _ in range(3):
            w.mul_(1.5)
            assert_close(fast(x, w)[0], x @ w)
    assert owner.plain == 1 and owner.replays[0].resting == []  # in the end it is copied in


def test_a_large_argument_that_stays_put_is_no_longer_copied(graphed):
    fast, owner = graphed(lambda x: [x.sum(1)])
    xs = [torch.randn(512, 512) for _ in range(2)]

    def is_copied_after(*places):
        for place in places:
            assert_close(fast(xs[place].neg_())[0], xs[place].sum(1))
        (replay,) = owner.replays
        return replay.copied == [0]

    assert is_copied_after(*[0, 1] * 40)
    assert not is_copied_after(*[0] * 32)
    assert is_copied_after(*[1] * 100)  # a second pardon takes longer
    assert not is_copied_after(*[1] * 200)


def test_a_graph_that_could_not_be_replaced_goes_on_copying(graphed, monkeypatch):
    fast, owner = graphed(lambda x, w: [(x * w).tanh().sum()], weights=[1])
    w, xs = torch.randn(512, requires_grad=True), [torch.randn(512, 512) for _ in range(2)]
    for x in xs * 4:
        fast(x, w)[0].backward()
    (replay,) = owner.replays
    monkeypatch.setattr(capture, "most_bytes", lambda device: 1.5 * replay.bytes)
    sum(fast(x, w)[0] for x in xs).backward()  # there is no room for a second graph
    for _ in range(40):
        fast(xs[0], w)[0].backward()
    assert owner.replays == [replay] and owner.plain == 2


def test_more_tensors_than_one_launch_copies_are_the_callers_too(graphed):
    fast, _ = graphed(lambda *xs: [x * 2 for x in xs])
    calls = [[torch.randn(n) for n in (3, 9000, 0, 5, 4096, 6, 7) * 6] for _ in range(4)]
    assert_close([list(fast(*xs)) for xs in calls], [[x * 2 for x in xs] for xs in calls])


@pytest.mark.parametrize("lie_at", [graph_call._lie_at, graph_call._lie_at_slowly])
def test_both_kinds_of_pytorch_build_see_which_arguments_moved(lie_at):
    x, w = torch.zeros(4), torch.zeros(4)
    places = [x.data_ptr(), None, w.data_ptr()]
    assert lie_at([x.view(2, 2), 3, w], places, [0, 2]) and lie_at([w, 3, x], places, [])
    for moved in (w.clone(), w[1:], x):
        assert lie_at([x, 3, moved], places, [0]) and not lie_at([x, 3, moved], places, [0, 2])


def test_each_shape_number_and_mode_has_its_own_graph(graphed):
    def scaled(x, factor, scalar):
        return [(x @ x.t()) * factor * scalar.item(), factor]

    fast, owner = graphed(scaled)
    cases = [(n, k, s) for n in (3, 5) for k in (1, 2.0) for s in (0.5, 3.0)]
    for rows, factor, scalar in cases * 2:
        args = torch.randn(rows, 8), factor, torch.tensor(scalar, dtype=torch.float64, device="cpu")
        if args[0].is_cpu:  # there the scalar is on the device, like any tensor
            args = args[0], factor * scalar, torch.tensor(1.0, dtype=torch.float64)
        assert_close(list(fast(*args)), scaled(*args))
        with torch.autocast(args[0].device.type, torch.bfloat16):
            assert_close(list(fast(*args)), scaled(*args))
    assert owner.replayed == owner.plain == 2 * len(cases)


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_graph_is_not_replayed_under_another_switch(graphed, switch):
    factor = 2  # which a graph keeps, as it keeps the vendor's choice of kernel
    fast, owner = graphed(lambda x: [x * factor])
    x = torch.randn(8)
    for mode, factor in [(contextlib.nullcontext, 2), (SWITCHES[switch], 3)] * 2:
        with mode():
            assert_close([fast(x)[0], fast(x)[0]], [x * factor] * 2)
    assert (owner.plain, owner.replayed) == (2, 6)


def test_shapes_that_keep_changing_cost_few_captures(graphed):
    fast, owner = graphed(lambda x: [x + 1], hurry=False)
    for _ in range(3):
        for size in range(1, 30):
            assert fast(torch.zeros(size))[0].tolist() == [1] * size
    assert len(owner.replays) == 2


def test_graphs_stay_under_the_bound(graphed, monkeypatch):
    fast, owner = graphed(lambda x: [x.exp()])
    for size in (99, 99, 100, 100):  # a process's first capture also sets up its generator
        fast(torch.randn(size))
    bound = 3.5 * owner.replays[1].bytes
    monkeypatch.setattr(capture, "most_bytes", lambda device: bound)
    for size in [101, 101, 102, 102, 100, 103, 103]:
        assert_close(fast(x := torch.randn(size))[0], x.exp())
    assert len(owner.replays) == 3 and sum(each.bytes for each in owner.replays) <= bound
    owner.hurry, plain = False, owner.plain
    for size in (100, 102, 103, 101):  # the one used longest ago is gone
        assert owner.plain == plain
        fast(torch.randn(size))
    assert owner.plain == plain + 1
    owner.hurry, bound = True, 10
    for _ in range(3):
        assert_close(fast(x := torch.randn(7))[0], x.exp())
    assert ["allowed" in reason for reason in owner.reasons] == [True]


def test_results_share_memory_as_in_eager(graphed):
    def aliases(x, y):
        z = x * y
        return x, x[1:].t(), z, z[0], z, (x + 1)[:, ::2], y.sum().expand(3), None, x[:0] + 1

    fast, owner = graphed(aliases)
    for turn in range(3):
        x, y = torch.randn(turn + 4, 6)[turn:], torch.randn(6).expand(4, 6)
        got, want = fast(x, y), aliases(x, y)
        assert_close(list(got), list(want), check_stride=True)
        assert got[0] is x and got[1].data_ptr() == x[1].data_ptr()
        assert got[2] is got[4] and got[3].data_ptr() == got[2].data_ptr()
    assert owner.replayed == 2


def test_writes_happen_once_a_call(graphed):
    def count(total, mean, variance, x):
        total[1:].add_(x.sum())
        return [F.batch_norm(x, mean, variance, training=True) + total[-1]]

    fast, owner = graphed(count)
    ours, theirs = ([torch.zeros(3), torch.zeros(5), torch.ones(5)] for _ in range(2))
    for x in torch.randn(5, 4, 5):
        version = ours[0]._version
        assert_close((fast(*ours, x)[0], ours), (count(*theirs, x)[0], theirs))
        assert ours[0]._version > version
    assert owner.replayed == 4


def test_a_write_is_seen_through_another_argument(graphed):
    fast, _ = graphed(lambda a, b: [a.add_(1).sum() + b.sum()])
    a = torch.zeros(4)
    found = [fast(a, b)[0].item() for b in (torch.ones(2), torch.ones(2), a[:2], a[2:], a[:2])]
    assert found == [6, 10, 18, 24, 30]


def test_writing_to_ever_new_tensors_runs_without(graphed):
    fast, owner = graphed(lambda x: [x.add_(1) * 2])
    xs = [torch.full((3,), float(n)) for n in range(8)]
    assert [fast(x)[0][0].item() for x in xs] == [2 * n + 2 for n in range(8)]
    assert [x[0].item() for x in xs] == list(range(1, 9))
    assert ["writes to an argument" in reason for reason in owner.reasons] == [True]


def test_random_numbers_are_eagers(graphed):
    def noisy(x):
        return [F.dropout(x, 0.5) + torch.rand_like(x)]

    (fast, owner), x, found = graphed(noisy), torch.ones(50), []
    for function in (fast, noisy):
        torch.manual_seed(1)
        found.append([function(x)[0] for _ in range(4)])
    if x.is_cuda or not owner.branch:  # the imitation draws in the order in which it runs
        assert_close(*found)
    assert owner.replayed == 3 and not torch.equal(*found[0][2:])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, n: [n.add_(1) * x.sum().item()], "makes the host wait"),
        (lambda x, n: [n.add_(1), x[x > 0]], "makes the host wait"),
        (lambda x, n: [n.add_(1), x.to_sparse().to_dense()], "sparse"),
    ],
)
def test_what_cannot_be_captured_runs_without(graphed, function, words):
    (fast, owner), ours, theirs = graphed(function), torch.zeros(2), torch.zeros(2)
    for x in torch.randn(4, 6):
        assert_close((list(fast(x, ours)), ours), (function(x, theirs), theirs))
    assert not owner.replayed and [words in reason for reason in owner.reasons] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function",
    [
        lambda x: [x + torch.rand((), device="cpu")],
        lambda x: [x + torch.tensor([1.0, 2.0, 3.0], device="cuda")],
        lambda x: [x.cpu() + 1],
        lambda x: [torch.linalg.inv(torch.diag(x))],
    ],
)
def test_work_on_the_host_runs_without(function):
    owner, x, found = Graphs(branch=True), torch.randn(3, device="cuda"), []
    for each in (Graphed(function, x.device, (), owner), function):
        torch.manual_seed(0)
        found.append([[each(x)[0], torch.rand_like(x)] for _ in range(4)])
    assert_close(*found)
    assert owner.reasons and not owner.replayed


def random_program(seed):
    """Branches, views, and writes to temporaries and to an argument."""

    def program(state, x):
        rng, live = random.Random(seed), [x * 1, x + state]
        for _ in range(30):
            a, b, kind = rng.choice(live), rng.choice(live), rng.randrange(7)
            if kind < 3:
                live.append([torch.sin(a) + b, a @ b / 16, (a - b).t()][kind])
            elif kind == 3:
                a[:, rng.randrange(4) :: 4].mul_(0.5)
            elif kind == 4:
                rng.choice([a, state])[rng.randrange(16)].copy_(b[0].cos())
            elif kind == 5:
                live.append(state.cumsum(0).tanh())
            elif len(live) > 2:
                live.pop(rng.randrange(len(live)))
        return [each.tanh() for each in live[-3:]]

    return program


def test_random_programs_match_eager(graphed):
    for seed in range(12):
        (fast, owner), ours = graphed(program := random_program(seed)), torch.randn(16, 16)
        theirs = ours.clone()
        for x in torch.randn(5, 16, 16):
            assert_close((list(fast(ours, x)), ours), (program(theirs, x), theirs), rtol=0, atol=0)
        assert owner.replayed == 4, owner.reasons


def test_threads_get_their_own_results(graphed):
    fast, wrong, x = graphed(lambda x: [x * 2 + 1])[0], [], torch.zeros(64)
    for _ in range(2):
        fast(x)

    def work(start):
        wrong.extend(n for n in range(start, 400, 4) if fast(x + n)[0][0] != 2 * n + 1)

    threads = [threading.Thread(target=work, args=[n]) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def gradients(function, xs, w, calls):
    """`calls` forward passes, and then one backward through them all."""
    xs = [x.clone().requires_grad_() for x in xs[:calls]]
    results = [function(x, w) for x in xs]
    w.grad = None
    sum(wide.square().sum() + scalar for wide, scalar in results).backward()
    return [list(each) for each in results], [x.grad for x in xs], w.grad


def test_training_follows_eager(graphed):
    (fast, owner), w = graphed(branches, weights=[1]), (torch.randn(64, 64) / 8).requires_grad_()
    got, want = [], []
    for calls in (1, 1, 1, 3, 2, graphs.MOST_PENDING + 2):
        xs = torch.randn(6, 32, 64)
        got.append(gradients(fast, xs, w, calls))
        want.append(gradients(branches, xs, w, calls))
        w.data.mul_(0.9)
    assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert owner.plain == 3 and len(owner.replays) == graphs.MOST_PENDING


@pytest.fixture
def trained(graphed):
    def layer(x, w, b):
        y = (x @ w).tanh().exp() + b
        return y, y.sum(), y.argmax(-1), y

    fast, owner = graphed(layer, weights=[1, 2])
    args = [torch.randn(shape).requires_grad_() for shape in ((4, 8), (8, 8), (4, 8))]
    for _ in range(2):
        torch.autograd.grad(fast(*args)[1], args)
    assert owner.replayed == 1, owner.reasons
    return fast, layer, args


def test_a_retained_graph_gives_the_same_gradients_again(trained):
    fast, layer, args = trained
    want, (y, total, index, again) = torch.autograd.grad(layer(*args)[1], args), fast(*args)
    assert again is y and not index.requires_grad
    for keep in (True, True, False):
        assert_close(torch.autograd.grad(total, args, retain_graph=keep), want)
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(total, args)


def test_gradients_accumulate_and_hooks_run(trained):
    (fast, layer, args), seen = trained, []
    args[2].register_hook(seen.append)
    for _ in range(3):
        fast(*args)[0].mul_(2).sum().backward()
    want = torch.autograd.grad(layer(*args)[1] * 6, args)
    assert_close([x.grad for x in args], list(want))
    assert len(seen) == 4


def test_a_weight_that_changes_before_backward_is_an_error(trained):
    fast, _, args = trained
    total = fast(*args)[1]
    with torch.no_grad():
        args[2].add_(1)  # backward does not read this one
    total.backward()
    total = fast(*args)[1]
    with torch.no_grad():
        args[1].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_second_derivatives_are_refused(trained):
    fast, _, args = trained
    with pytest.raises(InputError, match="second derivatives"):
        torch.autograd.grad(fast(*args)[1], args, create_graph=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_it(trained, reentrant):
    fast, layer, args = trained
    checkpoint(lambda *each: fast(*each)[1], *args, use_reentrant=reentrant).backward()
    assert_close([x.grad for x in args], list(torch.autograd.grad(layer(*args)[1], args)))


@pytest.mark.gpu
def test_it_can_be_captured_by_the_caller_and_called_on_any_stream():
    x, w = torch.randn(32, 64, device="cuda"), torch.randn(64, 64, device="cuda") / 8
    fast = Graphed(branches, x.device, [1], owner := Graphs(branch=True))
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(4):
                assert_close(list(fast(x, w)), list(branches(x, w)))
    assert len(owner.replays) == 2
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = fast(x, w)
    x.normal_()
    graph.replay()
    assert_close(list(got), list(branches(x, w)))


def test_a_gradient_flows_through_a_written_argument(graphed):
    def fill(out, w):
        out[1:] = w[1:].sin()
        return [w.cos()]

    (fast, owner), memory = graphed(fill, weights=[1]), torch.zeros(4)
    w = torch.randn(4).requires_grad_()
    for _ in range(4):
        out = memory.data  # a new tensor at the old address, as an allocator gives
        (y,) = fast(out, w)
        want = torch.cat([w[:1] * 0, w[1:].cos()]) - w.sin()
        assert_close(torch.autograd.grad(y.sum() + out.sum(), w)[0], want)
    assert ["gives an argument a gradient" in reason for reason in owner.reasons] == [True]


def test_gradients_that_are_switched_on_inside(graphed):
    fast, _ = graphed(torch.enable_grad()(lambda x: [x.sin()]))
    x = torch.randn(4).requires_grad_()
    for _ in range(3):
        with torch.no_grad():
            assert_close(torch.autograd.grad(fast(x), x, torch.ones(4))[0], x.cos())


def test_a_weight_on_the_host_is_read_in_each_call(graph_device):
    if graph_device.type == "cpu":  # only the key can be seen there
        key = Graphed(None, torch.device("cuda", 0), [0], Graphs(branch=False))._key
        assert key([torch.tensor(2.0)]) == key([torch.tensor(2.0)]) != key([torch.tensor(3.0)])
        return
    owner, x, scale = Graphs(branch=False), torch.ones(3, device=graph_device), torch.tensor(0.0)
    fast, owner.hurry = Graphed(lambda x, s: [x * s], graph_device, [1], owner), True
    for value in (2, 2, 2, 3, 3, 2):
        assert fast(x, scale.fill_(value))[0].tolist() == [value] * 3
    assert owner.replayed == 4


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_between_forward_and_backward_is_reported(trained, switch):
    """Attention's backward kernel follows from its forward one, in eager too."""
    fast, _, args = trained
    total = fast(*args)[1]
    with SWITCHES[switch](), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        total.backward()
    told = [it for it in seen if "keeps the precision" in str(it.message)]
    assert len(told) == ("attention" not in switch)


def test_a_graph_that_was_only_warned_about_is_not_replayed_under_strict_determinism(graphed):
    fast, owner = graphed(lambda x: [x * 2])
    x = torch.randn(8)
    with SWITCHES["determinism"]():
        for lenient in (True, True, False):
            torch.use_deterministic_algorithms(True, warn_only=lenient)
            fast(x)
    assert (owner.plain, owner.replayed) == (2, 1)


def test_a_weight_that_moves_before_backward_is_an_error(trained):
    fast, _, args = trained
    total = fast(*args)[1]
    args[1].data = args[1].data.clone()  # as sharding and offloading do
    with pytest.raises(InputError, match="moved in memory"):
        total.backward()


def test_state_that_backward_reads_and_a_later_call_writes_is_an_error(graphed):
    fast, owner = graphed(lambda state, w: [state.add_(1) * w], weights=[0, 1])
    state, w = torch.zeros(3), torch.ones(3).requires_grad_()
    for _ in range(2):
        assert_close(torch.autograd.grad(fast(state, w)[0].sum(), w)[0], state)
    first, _ = fast(state, w), fast(state, w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first[0].sum().backward()
    assert owner.replayed == 3


def test_a_weight_of_an_unused_result_gets_no_gradient(graphed):
    fast, owner = graphed(lambda a, b: [a.sin(), (a * b).cos()], weights=[0, 1])
    a, b = (torch.randn(3).requires_grad_() for _ in range(2))
    for used in (0, 0, 1, 0):
        found = torch.autograd.grad(fast(a, b)[used].sum(), (a, b), allow_unused=True)
        assert_close(found, [(a.cos(), None), (-b * (a * b).sin(), -a * (a * b).sin())][used])
    assert owner.replayed == 3
