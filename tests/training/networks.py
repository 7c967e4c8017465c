"""Small networks that the tests of training share, each with a task that it can learn."""

import math

import torch
import torch.nn.functional as F
from torch import nn

TOKENS = 23


class Layer(nn.Module):
    """Causal attention with shared heads and learned sinks, and a gated feed-forward layer."""

    def __init__(self, width, dropout):
        super().__init__()
        self.norms = nn.ModuleList([nn.RMSNorm(width), nn.LayerNorm(width)])
        self.q, self.kv, self.out = (nn.Linear(width, width) for _ in range(3))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.sinks, self.drop = nn.Parameter(torch.zeros(2)), nn.Dropout(dropout)

    def forward(self, x):
        h, length = self.norms[0](x), x.shape[1]
        q = self.q(h).unflatten(-1, (2, -1)).transpose(1, 2)
        k, v = self.kv(h)[:, None].chunk(2, -1)
        at = torch.arange(length, device=x.device)
        scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(at > at[:, None], -math.inf)
        column = self.sinks[:, None, None].expand(*scores.shape[:-1], 1)
        weights = self.drop(torch.cat([scores, column], -1).softmax(-1)[..., :-1])
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        gate, up = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Transformer(nn.Module):
    def __init__(self, layers=2, width=32, dropout=0.0):
        super().__init__()
        self.embed, self.place = nn.Embedding(TOKENS, width), nn.Parameter(torch.randn(24, width))
        self.layers = nn.Sequential(*(Layer(width, dropout) for _ in range(layers)))
        self.head = nn.Linear(width, TOKENS)

    def forward(self, ids, labels):
        x = self.layers(self.embed(ids) + self.place[: ids.shape[1]])
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), labels.flatten())

    @staticmethod
    def batch(seed, device="cpu", size=8):
        """The label is the token before, which only attention can fetch."""
        ids = torch.randint(TOKENS, (size, 24), generator=torch.Generator().manual_seed(seed))
        return ids.to(device), F.pad(ids[:, :-1], (1, 0), value=-100).to(device)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.spread = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.scale = nn.Parameter(torch.full((width, 1, 1), 0.5))

    def forward(self, x):
        return x + self.scale * self.mix(self.spread(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXt(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, width, 2, 2), Block(width), Block(width))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4))

    def forward(self, images, labels):
        return F.cross_entropy(self.head(self.body(images).mean((2, 3))).float(), labels)

    @staticmethod
    def batch(seed, device="cpu", size=8):
        """The label is the period of stripes in noise, too long for the stem to see."""
        generator = torch.Generator().manual_seed(seed)
        labels = torch.randint(4, (size,), generator=generator)
        phases = 6.3 * torch.rand(size, 1, generator=generator)
        stripes = torch.sin(torch.arange(20) * (labels[:, None] + 1) * 0.35 + phases)
        images = stripes[:, None, None] + 0.5 * torch.randn(size, 3, 20, 20, generator=generator)
        return images.to(device), labels.to(device)


def backward_kernels(regions):
    """Those that exist, which they do only once a backward pass has run them."""
    derived = (passes for region in regions for passes in region.trainable.passes.values())
    return {k for passes in derived for part in passes.backward.programs() for k in part.kernels()}


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}
