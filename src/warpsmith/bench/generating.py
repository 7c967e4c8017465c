"""A decoder that generates with a cache: the ways to call it, and how its steps are checked."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpsmith.bench.peers import Function
from warpsmith.measure.verify import Verdict, Verifier
from warpsmith.programs.request import extra

ROWS = {"qwen3_06b_b1_s128_generate": "qwen3_06b_b1_s128"}  # and the examples that they run
PEERS = ("eager", "reduce-overhead", "kept cache")


class Generation:
    """Greedy, for a fixed number of tokens: the model has none that ends a text."""

    def __init__(self, model: Any, prompt: Tensor, small: bool) -> None:
        self.model, self.prompt, self.count = model, prompt, 6 if small else 64
        self.peers: dict[str, Callable[[], Function]] = dict(
            zip(PEERS, (lambda: self._greedy(model), self._compiled, self._kept), strict=True)
        )

    def static(self, model: Any) -> Function:
        return self._greedy(model, cache_implementation="static")

    def _greedy(self, model: Any, **options: Any) -> Function:
        return functools.partial(
            model.generate, max_new_tokens=self.count, do_sample=False, use_cache=True, **options
        )

    @functools.cached_property
    def _twin(self) -> Any:
        """Given a static cache, transformers compiles the steps, and notes that on the model."""
        twin = copy.copy(self.model)
        if self.prompt.is_cpu:  # where it has to be asked
            twin.generation_config = config = copy.deepcopy(twin.generation_config)
            config.compile_config = extra("transformers", "hf").CompileConfig()
            config.compile_config._compile_all_devices = True
        return twin

    def _compiled(self) -> Function:
        return self.static(self._twin)

    def _kept(self) -> Function:
        """The caller keeps one cache, so that the steps' CUDA graph is recorded only once."""
        length = self.prompt.shape[1] + self.count - 1  # the last token is never stored
        cache = extra("transformers", "hf").StaticCache(self.model.config, max_cache_len=length)
        generate = self._greedy(self._twin, past_key_values=cache)

        def call(**arguments: Any) -> Any:
            cache.reset()
            return generate(**arguments)

        return call

    def check(self, generate: Function) -> Verdict:
        """Greedy tokens part ways at the first near tie, so they are not compared. Every step is
        handed a given token instead, and its logits must be those of one pass with no cache."""
        model, (batch, length) = self.model, self.prompt.shape
        draw = torch.Generator().manual_seed(0)
        # Another prompt than the warm-up's, which a replay that ignored its input would answer.
        shapes = (batch, length), (batch, self.count)
        drawn = (torch.randint(model.config.vocab_size, shape, generator=draw) for shape in shapes)
        inputs = tuple(tokens.to(self.prompt.device) for tokens in drawn)

        def in_one_pass(prompt: Tensor, given: Tensor) -> Any:
            tokens = torch.cat([prompt, given[:, :-1]], 1)
            return model(input_ids=tokens, use_cache=False).logits[:, length - 1 :]

        def in_steps(prompt: Tensor, given: Tensor) -> Tensor:
            seen: list[Tensor] = []

            def steer(_: Tensor, logits: Tensor) -> Tensor:
                seen.append(logits.to(model.dtype, copy=True))
                return torch.zeros_like(logits).scatter(1, given[:, len(seen) - 1, None], 1.0)

            generate(input_ids=prompt, logits_processor=[steer])
            return torch.stack(seen, 1)

        return Verifier(in_one_pass, inputs, draws=0).check(in_steps, last=True)
