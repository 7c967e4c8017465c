"""Makes up PyTorch programs, one line at a time, each line tried in eager as it is written."""

import math
import random
from dataclasses import dataclass, field

import torch

MOST_ELEMENTS = 150_000
UNARY = """
    {}.tanh(); {}.sin(); {}.sigmoid(); {}.relu(); -{}; {}.abs(); {} * 0.37; {} + 1.5; {} / 3
    F.gelu({}); {}.clamp(-1, 2); ({}.abs() + 1).log(); ({}.square() + 1).rsqrt(); {}.tanh().exp()
"""
BINARY = """
    {0} + {1}; {0} - {1}; {0} * {1}; {0} / ({1}.abs() + 1); torch.maximum({0}, {1})
"""
REDUCTIONS = """
    {x}.sum({d}); {x}.mean({d}); {x}.amax({d}); {x}.amin({d}); {x}.logsumexp({d})
    {x}.var({d}, correction=0); torch.linalg.vector_norm({x}, 2, {d})
"""
DEPENDENT = """
    {x}.softmax({d}); {x}.log_softmax({d}); {x} - {x}.mean({k}); {x} - {x}.amax({k})
    {x} / ({x}.abs().sum({k}) + 1); {x} * ({x}.square().mean({k}) + 0.1).rsqrt()
    ({x} - {x}.mean({k})) / ({x}.var({k}, correction=0) + 0.1).sqrt(); ({x} - {x}.amax({k})).exp()
    ({x}.softmax({d}) * {x}.log_softmax({d})).sum({d}); ({x}.softmax({d}) * {y}).sum({d})
    ({x} - {y}.mean({k})).square().sum({d}); ({x} / ({y}.abs().amax({k}) + 1)).sum({d})
    ({x}.softmax({d}) * ({x}.log_softmax({d}) - {y}.log_softmax({d}))).sum({d})
    ({x} * {y}.sum({k})).amax({d}); ({x} - {x}.amin({k})).abs().mean({d})
    {x}.relu() / ({x}.relu().sum({k}) + 1); ({x} - {y}.amax({k})).tanh().sum({d})
    {x}.gather({d}, {x}.argmax({k})); ({x}.softmax({d}) * {y}).amax({d})
    ({x} - {x}.logsumexp({k})).exp().square().sum({d}); ({x} == {x}.amax({k})).any({k}) * {x}
"""
MASKS = """
    {j} <= {i}; {j} < {i} + 3; ({j} <= {i}) & ({i} - {j} < 9); ({i} - {j}).abs() > 4; {j} < 21
    {i} // 8 == {j} // 8; ({j} < 2) | ({j} > {i}); ({i} + {j}) % 3 != 0; {j} * 2 >= {i}; {i} < 18
"""
NORMALISERS = """
    {}.softmax(-1); {}.softmax(-1); {}.softmax(-2); {}.sigmoid(); {}.tanh(); F.normalize({}, 1, -1)
"""


def _choices(text):
    return [entry.strip() for entry in text.replace("\n", ";").split(";") if entry.strip()]


@dataclass
class RandomProgram:
    """`lengths` are the sizes that inputs are made of."""

    rng: random.Random
    dtype: torch.dtype
    lengths: tuple[int, ...]
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)

    def __str__(self):
        inputs = [f"# {n}: {x.dtype} {tuple(x.shape)} {x.stride()}" for n, x in self.inputs.items()]
        return "\n".join([*inputs, *self.lines, f"return {', '.join(self.results)}"])

    def write(self, steps):
        rng = self.rng
        self.generator = torch.Generator().manual_seed(rng.randrange(2**31))
        batch = [rng.choice([1, 2, 3]) for _ in range(rng.randrange(3))]
        last = self.floats([*batch, rng.choice(self.lengths), rng.choice(self.lengths)])
        kinds = [self.unary, self.binary, self.view, self.join, self.gather, self.cast]
        kinds += [self.reduction, self.dependent, self.mask, self.product, self.attention]
        weights = [2, 3, 4, 2, 1, 1, 2, 5, 2, 3, 2]
        made = []
        while len(made) < steps:
            x = last if rng.random() < 0.8 or not made else rng.choice(made)
            if self.values[x].ndim < 2:
                text = f"{x}[..., None] * {self.floats([rng.choice(self.lengths)])}"
            else:
                text = rng.choices(kinds, weights)[0](x, list(self.values[x].shape))
            last = self.define(text) or last
            made += [last]
        self.results = [f"{name} * 2" for name in dict.fromkeys([last, rng.choice([last, *made])])]
        return self

    def define(self, text):
        value = eval(text, {"torch": torch, "F": torch.nn.functional, "inf": math.inf}, self.values)
        if value.numel() > MOST_ELEMENTS or value.ndim > 5:
            return None
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.values[name] = value
        return name

    def given(self, tensor):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = self.values[name] = tensor
        return name

    def floats(self, shape):
        layout = self.rng.choice(["dense", "dense", "reversed", "stepped"])
        stored = {"reversed": shape[::-1], "stepped": [*shape, 2]}.get(layout, shape)
        tensor = torch.randn(stored, generator=self.generator).to(self.dtype)
        if layout == "reversed":
            tensor = tensor.permute(list(reversed(range(len(shape)))))
        return self.given(tensor[..., 1] if layout == "stepped" else tensor)

    def like(self, shape):
        """An earlier value of this shape, or a new input."""
        fits = [
            n for n, v in self.values.items() if list(v.shape) == shape and v.dtype == self.dtype
        ]
        return self.rng.choice(fits) if fits and self.rng.random() < 0.5 else self.floats(shape)

    def pick(self, table, *names, **more):
        return self.rng.choice(_choices(table)).format(*names, **more)

    def unary(self, x, shape):
        return self.pick(UNARY, x)

    def binary(self, x, shape):
        other = [n if self.rng.random() < 0.7 else 1 for n in shape[self.rng.randrange(2) :]]
        return self.pick(BINARY, *self.rng.sample([x, self.like(other)], 2))

    def view(self, x, shape):
        rng = self.rng
        d, e = rng.sample(range(len(shape)), 2)
        n, before = shape[d], ":, " * d
        factor = rng.choice([f for f in range(1, min(n, 7) + 1) if n % f == 0])
        return x + rng.choice([
            f".transpose({d}, {e})", f".flatten({min(d, e)}, {max(d, e)})", f".flip({d})",
            f".unflatten({d}, ({factor}, -1))", f".unflatten({d}, (-1, {factor}))",
            f".reshape({shape[::-1]})", f"[{before}{n // 3}::{rng.choice([1, 2, 3])}]",
            f".select({d}, {rng.randrange(n)})", f".repeat_interleave(2, {d})",
            f".roll({rng.randrange(-5, 6)}, {d})", f".diagonal(0, {d}, {e})", ".mT.contiguous()",
            f".unfold({d}, {min(n, 3)}, 2)", f"[None].expand({[2, *shape]})",
        ])  # fmt: skip

    def join(self, x, shape):
        rng = self.rng
        d = rng.randrange(len(shape))
        if rng.random() < 0.3:
            return f"F.pad({x}, {[rng.randrange(4) for _ in range(4)]}, value=0.5)"
        other = self.like([*shape[:d], rng.choice([1, shape[d], *self.lengths]), *shape[d + 1 :]])
        pieces = rng.sample([x, other, f"{x}.cos()"], rng.choice([2, 3]))
        return f"torch.cat([{', '.join(pieces)}], {d})"

    def gather(self, x, shape):
        rng = self.rng
        d = rng.randrange(len(shape))
        count = rng.choice([1, *self.lengths])
        along = rng.random() < 0.5
        size = [*shape[:d], count, *shape[d + 1 :]] if along else [count]
        ids = self.given(torch.randint(shape[d], size, generator=self.generator))
        return f"{x}.{'gather' if along else 'index_select'}({d}, {ids})"

    def cast(self, x, shape):
        # Only inputs are narrowed: rounding a computed value would turn on its last bit.
        other = self.floats(shape[-1:])
        narrowed = self.rng.choice([".half()", ".bfloat16()", ".int()", ".gt(0)"])
        wide = f"{x}.to(torch.promote_types({x}.dtype, torch.float32))"
        return f"({wide} + {other}{narrowed}).type_as({x})"

    def reduction(self, x, shape):
        dims = self.rng.sample(range(len(shape)), self.rng.choice([1, 1, 2]))
        return self.pick(REDUCTIONS, x=x, d=f"{dims}, keepdim={self.rng.random() < 0.5}")

    def dependent(self, x, shape):
        d = self.rng.choice([-1, -1, self.rng.randrange(len(shape))])
        return self.pick(DEPENDENT, x=x, y=self.like(shape), d=d, k=f"{d}, keepdim=True")

    def _keep(self, x, rows, columns):
        if self.rng.random() < 0.3:
            edges = torch.randint(
                columns + 1, (self.rng.choice([1, rows]), 1), generator=self.generator
            )
            return self.given(torch.arange(columns) < edges)
        i, j = (f"torch.arange({n}, device={x}.device)" for n in (rows, columns))
        return f"({self.pick(MASKS, i=f'{i}[:, None]', j=j)})"

    def _masked(self, x, scores, rows, columns):
        keep = self._keep(x, rows, columns)
        return self.rng.choice([
            f"{scores}.masked_fill(~{keep}, -inf)", f"torch.where({keep}, {scores}, -1e4)",
            f"({scores} + torch.where({keep}, 0.0, -inf).type_as({x}))",
            f"{scores}.masked_fill(~{keep}, torch.finfo({x}.dtype).min)",
        ])  # fmt: skip

    def mask(self, x, shape):
        if self.rng.random() < 0.5:
            return self.pick("{0} * {1}; torch.where({1}, {0}, 0.5)", x, self._keep(x, *shape[-2:]))
        return f"{self._masked(x, x, *shape[-2:])}.softmax(-1).nan_to_num()"

    def _partner(self, shape, rows, columns):
        batch = [n if self.rng.random() < 0.8 else 1 for n in shape[:-2]]
        return self.like([*self.rng.choice([batch, batch, []]), rows, columns])

    def product(self, x, shape):
        width, scale = self.rng.choice([1, *self.lengths]), round(shape[-1] ** -0.5, 3)
        if shape[-1] <= 40 and self.rng.random() < 0.2:
            points = self._partner(shape, width, shape[-1])
            return f"({x}[..., None, :] - {points}[..., None, :, :]).square().mean(-1)"
        return f"{x} @ {self._partner(shape, shape[-1], width)} * {scale}"

    def attention(self, x, shape):
        keys = self.rng.choice(self.lengths)
        k = self._partner(shape, keys, shape[-1])
        v = self._partner(shape, keys, self.rng.choice(self.lengths))
        scores = f"({x} @ {k}.mT * {round(shape[-1] ** -0.5, 3)})"
        if self.rng.random() < 0.6:
            return f"({self._masked(x, scores, shape[-2], keys)}.softmax(-1) @ {v}).nan_to_num()"
        return f"{self.pick(NORMALISERS, scores)} @ {v}"
