"""Running the serving study. The processes start once, and are moved between cores."""

import contextlib
import dataclasses
import itertools
import json
import math
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from warpsmith.analysis import cores
from warpsmith.base.errors import InputError
from warpsmith.bench.records import Settings
from warpsmith.bench.serving import clients, engine, ranks
from warpsmith.bench.serving.records import MODEL, Pair, Plan, Point, Serving, percentile
from warpsmith.bench.studies import Asked, Running
from warpsmith.bench.worker import Worker, WorkerError
from warpsmith.programs.request import extra, one_line

# A CPU runs the model as well, so it gets a toy: this shows the method, and gives no figures.
_ON_CPU = Plan(
    layers=1, window=32, batch=4, requests=100, rate=10, tokenisers=1, clients=4, pair_window=32
)
_SMALL = dataclasses.replace(
    _ON_CPU, requests=10, rate=40, clients=2, characters=20_000, rivals=(0, 2), pair_seconds=0.3
)
_NOTICE = 0.05  # seconds for every process to get its orders

Job = tuple[Any, ...]  # a worker, a function, and its arguments


class _Condition(NamedTuple):
    cores: int
    reserved: bool = False
    loaded: bool = True


def plan(settings: Settings, asked: Asked) -> Serving:
    """Raises now whatever would stop the study. By default, budgets double up to all cores."""
    usual = _SMALL if settings.small else _ON_CPU if settings.device == "cpu" else Plan()
    most = cores.most()
    budgets = asked.budgets or [*(2**n for n in range(most.bit_length())), most]
    for count in budgets:
        cores.pick(count)
    extra("transformers", "hf")
    model = asked.model or MODEL
    _file(model, "tokenizer.json")
    try:
        config = json.loads(Path(_file(model, "config.json")).read_bytes())
        positions = config.get("max_position_embeddings") or config.get("n_positions")
    except (ValueError, AttributeError):
        raise InputError(f"the config.json of {model} is not a JSON object") from None
    window = min(usual.window, positions or usual.window)
    chosen = dataclasses.replace(
        usual,
        model=model,
        budgets=tuple(sorted(set(budgets))),
        window=window,
        pair_window=min(usual.pair_window, window),
    )
    return Serving(chosen)


def _file(model: str, name: str) -> str:
    folder = Path(model).expanduser()
    if folder.exists() or model.startswith((".", "/", "~")):
        if not (folder / name).is_file():
            raise InputError(f"{model} is not a folder with a {name}")
        return str(folder / name)
    try:
        return extra("huggingface_hub", "hf").hf_hub_download(model, name)
    except Exception as error:
        raise InputError(
            f"cannot get the {name} of {model} ({one_line(error)}); --model also takes a folder"
        ) from None


def run(result: Serving, settings: Settings, running: Running) -> None:
    """After a failure, what was measured until then is kept."""
    say = running.say
    with contextlib.closing(_Server(result.plan, running.timeout)) as server:
        try:
            say(f"serving: starting the engine and {len(server.clients)} tokenisers")
            result.dtype = server.start(settings.device)
            [(result.long_tokens, result.long_ms)] = server.ask((server.clients[0], clients.cost))
            result.points = _curve(server, say)
            running.save()
            _pairs(server, result, say)
        except WorkerError as error:
            result.failure = str(error)


class _Server:
    def __init__(self, plan: Plan, timeout: float) -> None:
        self.plan = plan
        self.ranks = [Worker(timeout) for _ in range(min(cores.most(), 2))]
        self.clients = [Worker(timeout) for _ in range(plan.tokenisers + plan.clients)]
        self.pool = futures.ThreadPoolExecutor(len(self.ranks) + len(self.clients))

    def start(self, device: str) -> str:
        plan = self.plan
        config, tokenizer = (_file(plan.model, name) for name in ("config.json", "tokenizer.json"))
        front, back = zip(*(multiprocessing.Pipe() for _ in self.clients))
        jobs: list[Job] = [
            (worker, engine.start, config, device, plan, [] if rank else list(back))
            for rank, worker in enumerate(self.ranks)
        ]
        for seed, (worker, pipe) in enumerate(zip(self.clients, front)):
            jobs.append((worker, clients.start, tokenizer, pipe, plan, seed))
        try:
            return self.ask(*jobs)[0]
        finally:
            for pipe in (*front, *back):
                pipe.close()

    def ask(self, *jobs: Job) -> list[Any]:
        """Run them side by side. The first to fail raises, whoever still waits for it."""
        for worker, *_ in jobs:
            worker.start()
        tasks = [self.pool.submit(worker.call, *job, say=print) for worker, *job in jobs]
        for task in futures.as_completed(tasks):
            task.result()
        return [task.result() for task in tasks]

    def close(self) -> None:
        workers = (*self.ranks, *self.clients)
        for worker in workers:
            worker.kill()
        self.pool.shutdown()
        for worker in workers:
            worker.close()


def _place(workers: Sequence[Worker], cpus: Sequence[int]) -> None:
    for worker in workers:
        cores.confine(worker.process.pid, cpus)


def _curve(server: _Server, say: Callable[[str], None]) -> list[Point]:
    plan = server.plan
    conditions = [_Condition(n, own) for n in plan.budgets for own in (False, True) if n > own]
    conditions.append(_Condition(plan.budgets[-1], loaded=False))
    found: dict[_Condition, list[tuple[engine.Served, float]]] = {each: [] for each in conditions}
    for turn in range(plan.rounds):
        say(f"serving: round {turn + 1} of {plan.rounds}, {len(conditions)} points")
        for condition in conditions[:: -1 if turn % 2 else 1]:  # so that drift cancels
            found[condition].append(_serve(server, condition, turn))
    return [_point(condition, rounds) for condition, rounds in found.items()]


def _serve(server: _Server, condition: _Condition, turn: int) -> tuple[engine.Served, float]:
    """One round at one point, and the long prompts answered a second during it."""
    plan, cpus = server.plan, cores.pick(condition.cores)
    _place(server.ranks[:1], cpus[-1:] if condition.reserved else cpus)
    _place(server.clients, cpus[:-1] if condition.reserved else cpus)
    draw = random.Random(turn)  # every point sees the same arrivals
    gaps = (draw.expovariate(plan.rate) for _ in range(plan.requests // plan.rounds - 1))
    begin = time.monotonic() + _NOTICE
    # Timing begins once every background client has.
    arrivals = list(itertools.accumulate(gaps, initial=begin + plan.interval * condition.loaded))
    jobs: list[Job] = [(server.ranks[0], engine.serve, plan, condition.loaded)]
    for at, worker in enumerate(server.clients[: plan.tokenisers]):
        jobs.append((worker, clients.timed, arrivals[at :: plan.tokenisers]))
    for at, worker in enumerate(server.clients[plan.tokenisers :] * condition.loaded):
        jobs.append((worker, clients.background, begin + plan.interval * at / plan.clients))
    served = server.ask(*jobs)[0]
    answered = sum(arrivals[0] <= moment <= arrivals[-1] for moment in served.long_answers)
    return served, answered / (arrivals[-1] - arrivals[0])


def _point(condition: _Condition, rounds: Sequence[tuple[engine.Served, float]]) -> Point:
    times = [seconds for served, _ in rounds for seconds in served.first_token]
    tokenising = [seconds for served, _ in rounds for seconds in served.tokenising]
    waiting = [served.waiting_share for served, _ in rounds if served.waiting_share is not None]

    def ms(values: list[float], percent: int) -> float | None:
        return 1e3 * found if (found := percentile(values, percent)) < math.inf else None

    return Point(
        *condition,
        requests=len(times),
        timeouts=times.count(math.inf),
        median_ms=ms(times, 50),
        p99_ms=ms(times, 99),
        tokenising_ms=ms(tokenising, 50),
        waiting_share=statistics.mean(waiting) if waiting else None,
        background=statistics.mean(rate for _, rate in rounds),
    )


def _pairs(server: _Server, result: Serving, say: Callable[[str], None]) -> None:
    if len(server.ranks) < 2:
        result.notes.append("two ranks were not measured: they need two cores")
        return
    say("serving: two ranks")
    plan, (first, second) = server.plan, cores.pick(2)
    _place(server.ranks[:1], [first])
    _place([server.ranks[1], *server.clients], [second])
    with tempfile.TemporaryDirectory(prefix="warpsmith-serving-") as folder:
        store = str(Path(folder, "store"))
        jobs: list[Job] = [
            (w, ranks.join, rank, store, plan) for rank, w in enumerate(server.ranks)
        ]
        if why := server.ask(*jobs)[0]:
            result.notes.append(f"two ranks were not measured: {why}")
            return
        for rivals in plan.rivals:
            begin = time.monotonic() + _NOTICE
            jobs = [(worker, ranks.run, plan, begin) for worker in server.ranks]
            jobs += [(w, clients.rival, begin + plan.pair_seconds) for w in server.clients[:rivals]]
            result.pairs.append(pair(rivals, server.ask(*jobs)[:2]))


def pair(rivals: int, logs: Sequence[ranks.Log]) -> Pair:
    """The ranks' collectives match by order, and their clocks are the same clock."""
    steps = len(logs[0].steps)
    inside = [[1e3 * (left - entered) for entered, left in log.collectives] for log in logs]
    early = [
        sum(
            max(min(arrived, left) - entered, 0)
            for (entered, left), (arrived, _) in zip(mine.collectives, other.collectives)
        )
        for mine, other in (logs, logs[::-1])
    ]
    return Pair(
        rivals,
        steps,
        step_ms=1e3 * percentile(logs[0].steps, 50),
        collectives=len(inside[0]),
        collective_ms=percentile(inside[0], 50),
        collective_p99_ms=percentile(inside[0], 99),
        inside_ms=[sum(times) / steps for times in inside],
        early_ms=[1e3 * seconds / steps for seconds in early],
        waiting_share=[log.waiting_share for log in logs],
    )
