"""Programs that the compiler was not written for: other spellings and other normalisers.

Each takes queries, keys and values of shape (batch, heads, length, size). Eager PyTorch stores
a length-by-length matrix for every one of them.
"""

import math

import torch
import torch.nn.functional as F


def positions(q, k):
    rows = torch.arange(q.shape[-2], device=q.device)
    return rows[:, None], torch.arange(k.shape[-2], device=q.device)[None, :]


def einsum_by_hand(q, k, v):
    s = torch.einsum("bhid,bhjd->bhij", q, k) * q.shape[-1] ** -0.5
    e = (s - s.max(-1, keepdim=True).values).exp()
    return torch.einsum("bhij,bhjd->bhid", e, v) / e.sum(-1)[..., None]


def merged_heads_tril(q, k, v):
    b, h, n, d = q.shape
    s = torch.bmm(q.reshape(b * h, n, d), k.reshape(b * h, n, d).transpose(1, 2)) / math.sqrt(d)
    hidden = torch.ones(n, n, dtype=torch.bool, device=q.device).triu(1)
    p = F.softmax(s.masked_fill(hidden, -math.inf), -1, dtype=torch.float32).to(v.dtype)
    return torch.bmm(p, v.flatten(0, 1)).view(b, h, n, d).transpose(1, 2).reshape(b, n, h * d)


def through_logsumexp(q, k, v):
    s = q @ k.mT / 4
    return torch.exp(s - torch.logsumexp(s, -1, keepdim=True)) @ v


def keys_first(q, k, v):
    return (v.mT @ (k @ q.mT * 0.2).log_softmax(-2).exp()).mT


def softmax_plus_one(q, k, v):
    s = (q @ k.mT * 0.2).float()
    m = s.amax(-1, keepdim=True).clamp(min=0)
    e = torch.exp(s - m)
    return (e / (torch.exp(-m) + e.sum(-1, keepdim=True))).to(v.dtype) @ v


def squared_relu(q, k, v):
    i, j = positions(q, k)
    w = torch.relu(q @ k.mT * 0.2).square() * (j <= i)
    return (w / (w.sum(-1, keepdim=True) + 1e-3)) @ v


def sigmoid_gate(q, k, v):
    return torch.sigmoid(q @ k.mT * 0.2 - math.log(k.shape[-2])) @ v


def retention(q, k, v):
    i, j = positions(q, k)
    decay = torch.where(j <= i, torch.exp((j - i) * 0.05), 0).to(q.dtype)
    s = q @ k.mT * 0.2 * decay
    return s / s.abs().sum(-1, keepdim=True).clamp(min=1) @ v


def cosine_l2(q, k, v):
    s = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT
    return F.normalize(s, dim=-1) @ v


def differential(q, k, v):
    (q1, q2), (k1, k2) = q.chunk(2, -1), k.chunk(2, -1)
    return ((q1 @ k1.mT * 0.3).softmax(-1) - 0.4 * (q2 @ k2.mT * 0.3).softmax(-1)) @ v


def prefix_blocks(q, k, v):
    i, j = positions(q, k)
    visible = (j < 20) | (j // 32 <= i // 32)
    bias = torch.zeros(visible.shape, dtype=q.dtype, device=q.device)
    bias.masked_fill_(~visible, torch.finfo(q.dtype).min)
    return (q @ k.mT * 0.2 + bias).softmax(-1) @ v


def zeroed_after(q, k, v):
    i, j = positions(q, k)
    hidden = (i - j).abs() > 40
    hidden = hidden | (i < 3)  # these rows see nothing
    return (q @ k.mT * 0.2).masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0) @ v


def entropy(q, k, v):
    logp = (q @ k.mT * 0.2).float().log_softmax(-1)
    return -(logp.exp() * logp).sum(-1)


def divergence(q, k, v):
    student, teacher = (q @ k.mT).float(), (v @ k.mT).float()
    return F.kl_div((student / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="batchmean")


def standardised_scores(q, k, v):
    s = (q @ k.mT).float()
    return ((s - s.mean(-1, keepdim=True)) / s.std(-1, keepdim=True)).softmax(-1).to(v.dtype) @ v


def smoothed_loss(q, k, v):
    logits = 30 * torch.tanh(F.linear(q.flatten(0, 2), k[0, 0]).float() / 30)
    target = torch.arange(len(logits), device=q.device) % k.shape[-2]
    return F.cross_entropy(logits, target, label_smoothing=0.1, ignore_index=5)


def chamfer(q, k, v):
    d = torch.cdist(q.float(), k.float())
    return d.amin(-1).mean() + d.amin(-2).mean()


def manhattan_neighbour(q, k, v):
    return (q[..., :, None, :8] - k[..., None, :, :8]).float().abs().sum(-1).min(-1)


def inverse_distance(q, k, v):
    w = 1 / (1 + (q[..., :, None, :3] - k[..., None, :, :3]).pow(2).sum(-1))
    return (w @ v) / w.sum(-1, keepdim=True)


def late_interaction(q, k, v):
    return torch.einsum("bhid,bgjd->bhgij", q, k).amax(-1).sum(-1)


def pairwise_sigmoid_loss(q, k, v):
    a, b = q.flatten(0, 2), k.flatten(0, 2)
    signs = 2 * torch.eye(len(a), device=a.device) - 1
    return -F.logsigmoid(signs * ((a @ b.T).float() * 0.1 - 2)).sum() / len(a)


def shifted_language_loss(q, k, v):
    logits = F.linear(torch.cat([q[0], v[0]]), k[0, 0])[:, :-1].float()
    flat = logits.reshape(-1, k.shape[-2])
    return F.cross_entropy(flat, torch.arange(len(flat), device=q.device) % 7)


def self_contrast(q, k, v):
    a, b = q[0, 0].float(), k[0, 0].float()
    others = a @ a.T * 0.1
    others.fill_diagonal_(-math.inf)
    return (others.logsumexp(-1) - (a @ b.T * 0.1).diag()).mean()


def sinkhorn(q, k, v):
    cost = (q[0, 0, :, None, :3] - k[0, 0, None, :, :3]).float().square().sum(-1)
    g = torch.zeros_like(cost[0])
    for _ in range(6):
        f = -(g - cost).logsumexp(1)
        g = -(f[:, None] - cost).logsumexp(0)
    return g


def two_sources(q, k, v):
    cut = k.shape[-2] // 3
    s = torch.cat([q @ k[..., :cut, :].mT * 0.1, q @ k[..., cut:, :].mT * 0.3], -1).softmax(-1)
    return s[..., :cut] @ v[..., :cut, :] + s[..., cut:] @ v[..., cut:, :]


def output_and_logsumexp(q, k, v):
    s = q @ k.mT * 0.2
    return s.softmax(-1) @ v, s.float().logsumexp(-1)


SPELLINGS = {
    function.__name__: function
    for function in (
        einsum_by_hand, merged_heads_tril, through_logsumexp, keys_first, softmax_plus_one,
        squared_relu, sigmoid_gate, retention, cosine_l2, differential, prefix_blocks,
        zeroed_after, entropy, divergence, standardised_scores, smoothed_loss, chamfer,
        manhattan_neighbour, inverse_distance, late_interaction, pairwise_sigmoid_loss,
        shifted_language_loss, self_contrast, sinkhorn, two_sources, output_and_logsumexp,
    )
}  # fmt: skip
