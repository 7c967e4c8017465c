"""Rows for the runtime and communication: a plain program, warpsmith's way, and its peers'."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from warpsmith import api
from warpsmith.bench import exchange, transfers, trees
from warpsmith.bench.peers import Function, captured, replayed
from warpsmith.planner import module
from warpsmith.planner.plans import EAGER, GRAPH, STREAMS
from warpsmith.programs import examples, loops
from warpsmith.programs.request import Request
from warpsmith.programs.workloads import WORKLOADS, small_op_chain


@dataclass(frozen=True)
class Contest:
    model: Function
    inputs: Any
    ours: Callable[[], Function]
    peers: Mapping[str, Callable[[], Function]] = field(default_factory=dict)  # of this row alone
    working: Callable[[], float] | None = None  # the share of our kernels' time that is not waiting
    plan: Callable[[], str] | None = None  # what warpsmith chose, once `ours` is built


def _resident(request: Request) -> Contest:
    """Each call of the chain has another length than the one before."""
    lengths = range(31, 40, 4) if request.small else range(1000, 4097, 206)
    pairs = [[torch.randn(n, device=request.device) / 2 for _ in range(2)] for n in lengths]
    block = functools.cache(lambda: api.resident(request.device))

    def chains(pairs: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return [small_op_chain(x, y) for x, y in pairs]

    def inside(pairs: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        with block():
            return chains(pairs)

    call = functools.partial(inside, pairs)
    return Contest(chains, (pairs,), lambda: inside, working=lambda: _working(request, call))


def _working(request: Request, call: Callable[[], object]) -> float:
    counter = api.resident(request.device, interceptor="python")
    for _ in range(10):
        call()
    return counter.stats().busy


def _replay(request: Request, fuse: bool) -> Contest:
    inputs = tuple(WORKLOADS["small_op_chain"][1](request.device, request.small))

    @functools.cache
    def ours() -> Function:
        rooms = [x.clone() for x in inputs]
        block = api.resident(request.device, interceptor="python")
        return replayed(block.record(small_op_chain, *rooms, fuse=fuse), rooms)

    return Contest(
        small_op_chain, inputs, ours, working=lambda: _working(request, lambda: ours()(*inputs))
    )


def _inception(request: Request) -> Contest:
    loaded = examples.load("inception_b1", request)

    @functools.cache
    def ours() -> module.Optimized:
        name = "warpsmith+inductor" + STREAMS if request.is_gpu else EAGER
        return api.optimize(loaded.model, loaded.inputs, plans=[name])

    def one_stream() -> Function:
        """The very same kernels."""
        runner = ours()._warpsmith
        plan = runner.plan.sibling(runner.plan.name.replace(STREAMS, GRAPH))
        return module.wrap(runner.model, plan, runner.report)

    return Contest(loaded.model, loaded.inputs, ours, {"one stream": one_stream})


def _loop(
    step: Function, until: Function, state: Any, limit: int, backend: str = "inductor"
) -> Contest:
    """Both sides run one compiled function, which takes a step and tests the condition."""

    def tested(pair: Any) -> Any:
        return (new := step(pair[0])), until(new)

    on_gpu = tree_leaves(state)[0].is_cuda
    fast = torch.compile(tested, dynamic=False, backend=backend) if on_gpu else tested

    def plain(state: Any) -> Any:
        return loops.plain_loop(step, until, state, limit)[0]

    def ours() -> Function:
        loop = api.loop_on_device(fast, until=lambda pair: pair[1], max_steps=limit)
        return lambda state: loop((state, until(state))).state[0]

    def read_by_host() -> Function:
        held = tree_map(torch.clone, state)

        def advance() -> Tensor:
            new, done = fast((held, never))
            _assign(held, new)
            return done  # type: ignore[no-any-return]

        never = torch.zeros_like(until(state))
        replay = captured(advance)

        def run(state: Any) -> Any:
            _assign(held, state)
            for _ in range(0 if until(held) else limit):
                if replay():
                    break
            return tree_map(torch.clone, held)

        return run

    return Contest(plain, (state,), ours, {"host reads": read_by_host})


def _assign(held: Any, new: Any) -> None:
    """In one kernel where the dtypes allow, as the loop on the device moves its state."""
    old, form = tree_flatten(held)
    pairs = zip(old, form.flatten_up_to(new), strict=True)
    rooms, values = zip(*(pair for pair in pairs if pair[0] is not pair[1]), strict=True)
    torch._foreach_copy_(rooms, values)


def _kmeans(request: Request) -> Contest:
    state = loops.kmeans_start(request.device, *(600, 3, 7) if request.small else (4096, 8, 16))
    return _loop(loops.kmeans_step, loops.kmeans_settled, state, 300, "warpsmith")


def _decoding(request: Request) -> Contest:
    words, width, length = (50, 32, 12) if request.small else (1000, 128, 128)
    model = loops.Decoder(words, width, length).to(request.device)
    return _loop(model.step, lambda state: state[1] >= length - 1, model.start([3]), length)


def _markov(request: Request) -> Contest:
    size = 16 if request.small else 256
    moves = torch.rand(size, size, device=request.device).softmax(1)
    state = torch.eye(size, device=request.device)[0].clone(), moves.new_ones(()), moves
    return _loop(loops.markov_step, loops.markov_settled, state, 1000)


def _segments(request: Request, count: int, width: tuple[int, ...], reduce: str) -> Contest:
    """Pareto lengths with exponent 1.1, of which the longest is cut off at `count`."""
    count //= 1000 if request.small else 1
    lengths = (torch.rand(count, dtype=torch.float64) ** (-1 / 1.1)).clamp(max=count).long()
    data = torch.randn(int(lengths.sum()), *width, device=request.device)

    def theirs(data: Tensor, lengths: Tensor) -> Tensor:
        return torch.segment_reduce(data, reduce, lengths=lengths, unsafe=True)

    def ours(data: Tensor, lengths: Tensor) -> Tensor:
        return api.segment_reduce(data, reduce, lengths=lengths)

    return Contest(theirs, (data, lengths.to(request.device)), lambda: ours)


def _prefetch(request: Request) -> Contest:
    """Pinned batches whose copy takes about as long as the work on them."""
    rows, width, device = (*((8, 16) if request.small else (4096, 4096)), request.device)
    batches = [torch.randn(rows, width).bfloat16() for _ in range(8)]
    batches = [batch.pin_memory() if request.is_gpu else batch for batch in batches]
    weight = (torch.randn(width, width, device=device) / width**0.5).bfloat16()

    def work(batches: Iterable[Tensor], w: Tensor) -> list[Tensor]:
        return [(x @ w @ w @ w)[:8].clone() for x in batches]

    def in_turn(batches: Sequence[Tensor], w: Tensor) -> list[Tensor]:
        return work((batch.to(device, non_blocking=True) for batch in batches), w)

    def ahead(batches: Sequence[Tensor], w: Tensor) -> list[Tensor]:
        return work(api.prefetch(batches, device), w)

    return Contest(in_turn, (batches, weight), lambda: ahead)


def _exchange(request: Request) -> Contest:
    ways = exchange.Exchange(request.device)
    peers = {"host-driven": ways.driven_by_host, "one graph": ways.in_one_graph}
    return Contest(exchange.plain, (ways.shares,), ways.issued_by_gpu, peers)


def _transfers(request: Request) -> Contest:
    schedule = transfers.Schedule(request)
    ours = functools.partial(schedule.contender, transfers.FOUND)
    names = transfers.IN_SEQUENCE, transfers.PRIORITY
    peers = {name: functools.partial(schedule.contender, name) for name in names}

    def plan() -> str:
        return str(schedule.settings[transfers.FOUND])

    return Contest(transfers.plain, schedule.inputs, ours, peers, plan=plan)


def _trees(request: Request) -> Contest:
    row = trees.Trees(request)
    return Contest(row.theirs, (row.x,), row.ours, {"xgboost": lambda: row.theirs}, plan=row.plan)


# For each: how it is built, and the names of its peers, which are its own or among the usual ones.
Contests = dict[str, tuple[Callable[[Request], Contest], tuple[str, ...]]]
RUNTIME: Contests = {
    "inception_streams": (_inception, ("eager", "one stream")),
    "prefetch": (_prefetch, ("eager",)),
    "loop_markov": (_markov, ("eager", "host reads")),
    "loop_kmeans": (_kmeans, ("eager", "host reads")),
    "loop_decoding": (_decoding, ("eager", "host reads")),
    "segments_sum": (functools.partial(_segments, count=10**6, width=(), reduce="sum"), ("eager",)),
    "segments_max": (
        functools.partial(_segments, count=10**5, width=(64,), reduce="max"),
        ("eager",),
    ),
    "resident": (_resident, ("eager",)),
    "replay_tasks": (functools.partial(_replay, fuse=False), ("eager", "graph")),
    "replay_fused": (functools.partial(_replay, fuse=True), ("eager",)),
}
COMMUNICATION: Contests = {
    "local_all_reduce": (_exchange, ("host-driven", "one graph")),
    "products_transfers": (_transfers, (transfers.IN_SEQUENCE, transfers.PRIORITY)),
}
# They need an extra, and so run only when named.
FRAMEWORKS: Contests = {"xgboost_trees": (_trees, ("xgboost",))}
CONTESTS = RUNTIME | COMMUNICATION | FRAMEWORKS
NEED_NVIDIA = ("local_all_reduce",)
