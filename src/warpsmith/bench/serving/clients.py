"""The front of the server: processes that tokenise prompts and hand them to the engine.

These are jobs for a `Worker`. They import no PyTorch. Times are `time.monotonic`, which all
processes of a machine share.
"""

import importlib
import random
import statistics
import time
from array import array
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from warpsmith.bench.serving.records import Plan
from warpsmith.bench.worker import Link

_CHARACTERS_A_TOKEN = 5  # a little more than English has, so that a short prompt fills the window


class Request(NamedTuple):
    arrived: float
    tokenised: float
    timed: bool  # or else it is background
    tokens: bytes  # 64-bit; none if it timed out before its turn


@dataclass
class _Client:
    tokenizer: Any
    text: str
    engine: Connection
    plan: Plan
    random: random.Random

    def tokens(self, characters: int) -> list[int]:
        start = self.random.randrange(len(self.text) - characters)
        return self.tokenizer.encode(self.text[start : start + characters]).ids

    def submit(self, arrived: float, timed: bool) -> None:
        window, kept = self.plan.window, []
        if not timed or time.monotonic() < arrived + self.plan.timeout:
            tokens = self.tokens(window * _CHARACTERS_A_TOKEN if timed else self.plan.characters)
            kept = (tokens * -(-window // len(tokens)))[-window:]
        self.engine.send(Request(arrived, time.monotonic(), timed, array("q", kept).tobytes()))


_client: _Client


def start(path: str, engine: Connection, plan: Plan, seed: int, link: Link) -> None:
    global _client
    tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(path)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # Real prose that every installation has: the language reference.
    text = "\n".join(importlib.import_module("pydoc_data.topics").topics.values())
    text *= 1 + max(plan.characters, plan.window * _CHARACTERS_A_TOKEN) // len(text)
    _client = _Client(tokenizer, text, engine, plan, random.Random(seed))
    _client.tokens(plan.characters)  # fills the tokenizer's cache of words


def cost(link: Link) -> tuple[int, float]:
    """The tokens of a long prompt, and the milliseconds of CPU time that they take."""
    counts, times = [], []
    for _ in range(3):
        began = time.process_time()
        counts.append(len(_client.tokens(_client.plan.characters)))
        times.append(1e3 * (time.process_time() - began))
    return statistics.median_low(counts), statistics.median(times)


def timed(arrivals: list[float], link: Link) -> None:
    """A request's clock starts when it was due, so a late tokeniser hides nothing."""
    for due in arrivals:
        time.sleep(max(due - time.monotonic(), 0))
        _client.submit(due, timed=True)
    _client.engine.send(None)


def background(due: float, link: Link) -> None:
    """Send long prompts until the engine says to stop."""
    while not _client.engine.poll(max(due - time.monotonic(), 0)):
        _client.submit(due, timed=False)
        due = max(due + _client.plan.interval, time.monotonic())
    _client.engine.recv()
    _client.engine.send(None)


def rival(until: float, link: Link) -> None:
    """Tokenise long prompts back to back."""
    while time.monotonic() < until:
        _client.tokens(_client.plan.characters)
