"""Fresh inputs in the image of an example."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from warpsmith.measure import trees
from warpsmith.measure.compare import chunks, computable, mask_level, value_range
from warpsmith.measure.widen import FP8


@dataclass(frozen=True)
class _Style:
    magnitude: float  # the root mean square of the entries that are redrawn
    level: float  # entries below it are a mask, and stay, as do NaN and infinities
    patched: bool  # whether there are any such


class Draws:
    """Floats are redrawn, signed. Integers, masks, strides and everything else stay."""

    def __init__(self, example: trees.Arguments) -> None:
        self.example = example
        styles = {path: _style(tensor) for path, tensor in trees.tensors(example, "").items()}
        self._styles = {path: style for path, style in styles.items() if style}

    @property
    def magnitudes(self) -> list[float]:
        """One for each input that is redrawn."""
        return [style.magnitude for style in self._styles.values()]

    def draw(self, scale: float | None, seed: int, *, shuffle: bool = False) -> trees.Arguments:
        """Normal values with this deviation; with None, each input's own magnitude.

        `shuffle` permutes the example's values instead, for a program that accepts only some.
        """
        inputs = trees.cloned(self.example)
        generators: dict[Hashable, torch.Generator] = {}
        for path, tensor in trees.tensors(inputs, "").items():
            if (style := self._styles.get(path)) is None:
                continue
            if tensor.device not in generators:
                generators[tensor.device] = torch.Generator(tensor.device).manual_seed(seed)
            generator = generators[tensor.device]
            for (part,) in chunks(_distinct(tensor)):
                if shuffle:
                    order = torch.randperm(part.numel(), generator=generator, device=part.device)
                    part.copy_(part.flatten()[order].view(part.shape))
                    continue
                old = computable(part)
                fresh = torch.empty(part.shape, dtype=old.dtype, device=part.device)
                fresh.normal_(0.0, scale or style.magnitude, generator=generator)
                if part.dtype in FP8:  # quantised values come close to the end of their range
                    fresh.clamp_(torch.finfo(part.dtype).min, torch.finfo(part.dtype).max)
                if style.patched:
                    fresh = torch.where(_ordinary(old, style.level), fresh, old)
                part.copy_(fresh)
        return inputs


def _distinct(tensor: torch.Tensor) -> torch.Tensor:
    """A writable view in which a broadcast axis has length one."""
    view = trees.view_like(tensor, tensor.untyped_storage())
    shape = [min(size, 1) if step == 0 else size for size, step in zip(view.shape, view.stride())]
    return view.as_strided(shape, view.stride())


def _ordinary(part: torch.Tensor, level: float) -> torch.Tensor:
    return part.isfinite() & (part >= level)


def _style(tensor: torch.Tensor) -> _Style | None:
    """None for a tensor that keeps the example's values."""
    wrapped = trees.is_wrapped_float(tensor)
    is_float = tensor.dtype in trees.FLOATS or tensor.dtype in FP8
    if not is_float or wrapped or not trees.is_plain(tensor) or not tensor.numel():
        return None
    tensor = _distinct(tensor)
    level = mask_level(tensor)
    low, high = value_range(tensor)
    plain = level == -math.inf and math.isfinite(low - high) and (low, high) != (0, 1)
    squares, count, zeros, ones = 0.0, 0, 0, 0
    for (narrow,) in chunks(tensor):
        part = computable(narrow)
        if plain:  # no mask of either kind, which spares most passes
            squares += torch.linalg.vector_norm(part.double()).square().item()
            count += part.numel()
            continue
        ordinary = _ordinary(part, level)
        squares += torch.where(ordinary, part, 0.0).double().square().sum().item()
        count += int(ordinary.sum())
        zeros += int((part == 0).sum())
        ones += int((part == 1).sum())
    patched = count < tensor.numel()
    magnitude = math.sqrt(squares / max(count, 1))
    additive_mask = patched and zeros == count
    multiplicative_mask = zeros and ones and zeros + ones == tensor.numel()
    extreme = tensor.dtype not in FP8 and magnitude > torch.finfo(tensor.dtype).max / 8
    if additive_mask or multiplicative_mask or extreme:
        return None
    return _Style(magnitude or 1.0, level, patched)
