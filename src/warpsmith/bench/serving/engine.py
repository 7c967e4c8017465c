"""The back of the server: the process whose one thread launches the model. Jobs for a `Worker`."""

import collections
import gc
import math
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from warpsmith.analysis import cores
from warpsmith.bench.serving.clients import Request
from warpsmith.bench.serving.records import Plan
from warpsmith.bench.worker import Link
from warpsmith.programs.request import Request as Wanted
from warpsmith.programs.request import extra


@dataclass
class Served:
    """Seconds of each timed request, infinite for a time-out."""

    first_token: list[float] = field(default_factory=list)
    tokenising: list[float] = field(default_factory=list)
    long_answers: list[float] = field(default_factory=list)  # when they were given
    waiting_share: float | None = None


model: Any  # of this process
_pipes: list[Connection] = []


def start(config: str, device: str, plan: Plan, pipes: list[Connection], link: Link) -> str:
    """Build the model, with weights that are random but the same in every process."""
    global model
    hf, wanted = extra("transformers", "hf"), Wanted(torch.device(device))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles a plan for each size of batch
    settings = hf.AutoConfig.from_pretrained(config, trust_remote_code=False)
    settings.num_hidden_layers = plan.layers or settings.num_hidden_layers
    with wanted.device:
        model = hf.AutoModelForCausalLM.from_config(settings, dtype=wanted.floats).eval()
    _pipes[:] = pipes
    for size in range(plan.batch if pipes else 0, 0, -1):  # libraries plan each shape once
        first_tokens(torch.zeros(size, plan.window, dtype=torch.int64))
    gc.freeze()  # a full collection over the imported modules would show in the 99th percentile
    return str(wanted.floats).removeprefix("torch.")


@torch.inference_mode()
def first_tokens(prompts: torch.Tensor) -> list[int]:
    """One prefill, which fills a cache as a server's would, and the greedy choice."""
    logits = model(prompts.to(model.device), use_cache=True, logits_to_keep=1).logits
    return logits[:, -1].argmax(-1).tolist()


def serve(plan: Plan, loaded: bool, link: Link) -> Served:
    """Answer in order of arrival, a batch at a time, until every client has finished."""
    served, queue = Served(), collections.deque[Request]()
    timed, background = _pipes[: plan.tokenisers], _pipes[plan.tokenisers :] * loaded
    with cores.watch() as use:
        while timed or any(request.timed for request in queue):
            for pipe in wait(timed + background, 0 if queue else None):
                if not _receive(pipe, queue):
                    timed.remove(pipe)  # type: ignore[arg-type]
            _step(queue, plan, served)
    for pipe in background:
        pipe.send(None)
    for pipe in background:
        while pipe.recv() is not None:
            pass
    served.waiting_share = use.waiting_share
    return served


def _receive(pipe: Any, queue: collections.deque[Request]) -> bool:
    """False once the client has finished."""
    while pipe.poll():
        if (request := pipe.recv()) is None:
            return False
        queue.append(request)
    return True


def _step(queue: collections.deque[Request], plan: Plan, served: Served) -> None:
    """A request that has timed out is dropped, since nobody waits for it."""
    taken: list[Request] = []
    batch: list[bytes] = []
    now = time.monotonic()
    while queue and len(batch) < plan.batch:
        taken.append(request := queue.popleft())
        if request.tokens and not (request.timed and now - request.arrived >= plan.timeout):
            batch.append(request.tokens)
    if batch:
        prompts = torch.frombuffer(bytearray().join(batch), dtype=torch.int64)
        first_tokens(prompts.view(len(batch), -1))
    now = time.monotonic()
    for request in taken:
        if request.timed:
            for times, end in ((served.first_token, now), (served.tokenising, request.tokenised)):
                seconds = end - request.arrived
                times.append(seconds if seconds < plan.timeout else math.inf)
        else:
            served.long_answers.append(now)
