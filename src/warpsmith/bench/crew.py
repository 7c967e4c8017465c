"""Workers that compile and check many rows side by side, and then time them one at a time.

A row stays in the process that prepared it, so nothing is traced or compiled twice. While they
prepare, the workers take turns at the device (`measure.turns`); while one times, the rest sleep.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent import futures

from warpsmith.bench import jobs, rows
from warpsmith.bench.records import OURS, Point, Row, Settings
from warpsmith.bench.worker import Turn, Worker, WorkerError

_ROWS_A_WORKER = 3  # whose inputs are in memory at once


class Crew:
    def __init__(
        self, size: int, settings: Settings, timeout: float, say: Callable[[str], None]
    ) -> None:
        self.settings, self.say, turn = settings, say, Turn()
        self.workers = [Worker(timeout, turn, rank) for rank in range(size)]
        self.failures: dict[rows.Case, str] = {}
        self.closing = False
        self.pool = futures.ThreadPoolExecutor(size)  # a thread to talk to each worker
        self.running: list[futures.Future[None]] = []

    def measure(self, cases: Sequence[rows.Case]) -> Iterator[Row]:
        """The row of each case, in their order."""
        size = len(self.workers)
        step = size * _ROWS_A_WORKER if size > 1 else 1
        for start in range(0, len(cases), step):
            orders = {c: jobs.Order(c, self.settings, size) for c in cases[start : start + step]}
            shares = list(zip(self.workers, deal(list(orders), size)))
            leaders = _leaders(list(orders))
            if size > 1:
                self.say(f"preparing {len(orders)} rows in {len(shares)} processes")
            self.running = [
                self.pool.submit(self._prepare, worker, [orders[case] for case in share], leaders)
                for worker, share in shares
            ]
            for task in self.running:
                task.result()
            owners = {case: worker for worker, share in shares for case in share}
            for case, order in orders.items():
                yield self._measure(owners[case], order)

    def close(self) -> None:
        self.closing = True
        while futures.wait(self.running, timeout=0.1).not_done:  # the run was interrupted
            for worker in self.workers:
                worker.kill()
        with self.pool:
            list(self.pool.map(Worker.close, self.workers))

    def _prepare(self, worker: Worker, share: list[jobs.Order], leaders: set[rows.Case]) -> None:
        # The others start with their peers, and then find the leader's kernels in Triton's cache.
        parts = [(order, OURS) for order in share if order.case in leaders]
        parts += [(o, peer) for o in share for peer in rows.peers_of(o.case, self.settings)]
        parts += [(order, OURS) for order in share if order.case not in leaders]
        parts += [(order, rows.CHECK) for order in share]
        for order, part in parts:
            if order.case in self.failures or self.closing:
                continue
            try:
                worker.call(jobs.prepare, order, part, say=self._sayer(order.case))
            except WorkerError as error:  # the next process prepares again whatever was lost
                if part in (OURS, rows.CHECK):
                    self.failures[order.case] = str(error)
                else:
                    order.dropped[part] = str(error)

    def _measure(self, worker: Worker, order: jobs.Order) -> Row:
        row = rows.empty_row(order.case)
        row.failure = self.failures.get(order.case)
        if not row.failure:
            try:
                return worker.call(jobs.measure, order, say=self._sayer(order.case))
            except WorkerError as error:
                row.failure = str(error)
        return row

    def _sayer(self, case: rows.Case) -> Callable[[str], None]:
        def say(line: str) -> None:
            if not isinstance(case, Point):
                self.say(f"{case}: {line}")
            elif line.endswith(OURS):  # or the study alone would print hundreds of lines
                self.say(f"{case.name}: {line}")

        return say


def _leaders(cases: Sequence[rows.Case]) -> set[rows.Case]:
    """One case for each set of kernels: a curve's points share theirs, unless the batch is 1."""
    kernels = {(c.panel, c.batch == 1) if isinstance(c, Point) else c: c for c in reversed(cases)}
    return set(kernels.values())


def deal(cases: Sequence[rows.Case], size: int) -> list[list[rows.Case]]:
    """The slowest cases go to the first workers, which get fewer and have the right of way."""
    leaders = _leaders(cases)
    ranked = sorted(cases, key=lambda case: (case not in rows.WHOLE_MODELS, case not in leaders))
    shares = [[case] for case in ranked[:size]]
    for n, case in enumerate(ranked[size:]):
        shares[-1 - n % size].append(case)
    return shares
