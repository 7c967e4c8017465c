"""Steps and conditions to loop over, and the plain loop that they are compared with."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only


def plain_loop(
    step: Callable[[Any], Any], until: Callable[[Any], Any], state: Any, max_steps: int
) -> tuple[Any, int, bool]:
    state, steps = tree_map_only(torch.Tensor, torch.clone, state), 0
    while steps < max_steps and not until(state):
        state, steps = step(state), steps + 1
    return state, steps, bool(until(state))


def markov_step(state: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Towards the stationary distribution of a chain that mostly stays where it is."""
    shares, _, moves = state
    new = torch.lerp(shares, (shares[:, None] * moves).sum(0), 0.05)
    return new, (new - shares).abs().max(), moves


def markov_settled(state: Sequence[Tensor]) -> Tensor:
    return state[1] < 1e-6


def kmeans_step(state: dict[str, Tensor]) -> dict[str, Tensor]:
    points, centres = state["points"], state["centres"]
    nearest = (centres.square().sum(1) - 2 * points @ centres.T).argmin(1)
    members = (nearest == torch.arange(len(centres), device=points.device)[:, None]).to(
        points.dtype
    )
    counts = members.sum(1, keepdim=True)
    moved = torch.where(counts > 0, members @ points / counts, centres)
    return {"centres": moved, "points": points, "shift": (moved - centres).abs().max()}


def kmeans_settled(state: dict[str, Tensor]) -> Tensor:
    return state["shift"] < 1e-6


def kmeans_start(
    device: torch.device | str, count: int = 600, width: int = 3, clusters: int = 7
) -> dict[str, Tensor]:
    points = torch.randn(count, width).to(device)
    return {"points": points, "centres": points[:clusters], "shift": points.new_ones(())}


class Decoder(nn.Module):
    """One attention layer that writes to a cache of fixed size."""

    def __init__(self, words: int = 50, width: int = 32, length: int = 24) -> None:
        super().__init__()
        self.embed, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        self.qkv, self.head = nn.Linear(width, 3 * width), nn.Linear(width, words)

    def forward(self, token: Tensor, at: Tensor, keys: Tensor, values: Tensor) -> Any:
        x = self.embed(token) + self.places(at)
        q, k, v = self.qkv(x).chunk(3, -1)
        keys.index_copy_(1, at, k)
        values.index_copy_(1, at, v)
        seen = torch.arange(keys.shape[1], device=at.device) <= at
        return self.head(
            x + 4 * functional.scaled_dot_product_attention(q, keys, values, seen[None])
        )

    def step(self, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
        tokens, at, keys, values = state
        token = self(tokens.index_select(1, at), at, keys, values).argmax(-1)
        return tokens.index_copy_(1, at + 1, token), at + 1, keys, values

    def start(self, first: Sequence[int]) -> tuple[Tensor, ...]:
        weight = self.places.weight
        tokens = torch.full((len(first), len(weight)), -1, device=weight.device)
        tokens[:, 0] = torch.tensor(first)
        keys, values = (weight.new_zeros(len(first), *weight.shape) for _ in range(2))
        return tokens, tokens.new_zeros(1), keys, values

    def without_cache(self, tokens: Tensor) -> Any:
        """The word that follows each place, from all the words at once."""
        x = self.embed(tokens) + self.places.weight[: tokens.shape[1]]
        q, k, v = self.qkv(x).chunk(3, -1)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head(x + 4 * mixed).argmax(-1)
