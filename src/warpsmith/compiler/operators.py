"""Programs as PyTorch operators, `(tensors, sizes) -> tensors`, which Inductor can call."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from warpsmith.base import cache
from warpsmith.base.errors import InputError
from warpsmith.compiler.chunked import Chunked
from warpsmith.compiler.compiled import Compiled
from warpsmith.compiler.frontend.fx_tools import size_value
from warpsmith.compiler.ir.printer import fingerprint
from warpsmith.compiler.schedule.sizes import dense_strides
from warpsmith.compiler.training import Passes, Results, Writes

_library = torch.library.Library("warpsmith", "FRAGMENT")  # type: ignore[no-untyped-call]
_defined: set[str] = set()
# The memory of each result that backward reads, with the writes to it after its graph returned.
_saved: weakref.WeakKeyDictionary[Any, Writes] = weakref.WeakKeyDictionary()


def define(
    name: str,
    program: Compiled | Chunked,
    run: Callable[..., Results],
    called_as: Compiled | None = None,
) -> Any:
    """An operator that calls `run`, with the arguments and the results of `program`."""

    def fake(tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> list[torch.Tensor]:
        sizes, outputs = (called_as or program).sizes([*tensors, *numbers]), program.program.outputs
        return [
            torch.empty_strided(
                [size_value(extent, sizes) for extent in output.shape],
                [size_value(stride, sizes) for stride in dense_strides(output.shape, order)],
                dtype=output.dtype,
                device=program.device,
            )
            for output, order in zip(outputs, program.program.orders, strict=True)
        ]

    if name not in _defined:
        _defined.add(name)
        _library.define(f"{name}(Tensor[] tensors, SymInt[] sizes) -> Tensor[]")  # type: ignore[no-untyped-call]
        _library.impl(
            name, lambda tensors, sizes: list(run(*tensors, *sizes)), "CompositeExplicitAutograd"
        )  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"warpsmith::{name}", fake, lib=_library)
    return getattr(torch.ops.warpsmith, name).default


def define_differentiable(
    name: str, passes: Passes, attached: Sequence[int], announce: Callable[[tuple[Any, ...]], None]
) -> Any:
    """It takes what the source program takes, and returns what is saved after its outputs."""
    source, pair, backward = passes.source, passes.pair, passes.backward
    texts = (fingerprint(part.program) for part in (passes.forward, backward))
    moving = sorted({*pair.differentiable, *attached})
    name = f"{name}_{cache.digest(*texts, str((pair.reads, pair.gradients, moving)))[:8]}"
    if name in _defined:
        return getattr(torch.ops.warpsmith, name).default

    # The outputs that are also saved, each with its place among backward's arguments.
    kept = enumerate(pair.keeps, len(pair.reads))
    visible = {n: place for place, n in kept if n < len(source.program.outputs)}

    def run(*args: Any) -> Results:
        announce(args)
        results = passes.forward.run(args[: len(source.program.inputs)], source.sizes(args))
        for n in visible:
            _saved[results[n].untyped_storage()] = Writes()
        return results

    def run_backward(*args: Any) -> Results:
        if any(_saved.get(args[n].untyped_storage()) for n in visible.values()):
            raise InputError(
                "a result of a fused region was modified by an inplace operation, and its gradient "
                'needs it: write to a copy instead, or compile with rest="aten"'
            )
        return backward(*args)

    def save(ctx: Any, inputs: tuple[Any, Any], output: list[torch.Tensor]) -> None:
        sizes = source.sizes([*inputs[0], *inputs[1]])
        ctx.numbers = [sizes[size] for size in backward.extra_sizes]
        ctx.save_for_backward(*(inputs[0][n] for n in pair.reads), *(output[n] for n in pair.keeps))
        ctx.mark_non_differentiable(*(x for n, x in enumerate(output) if n not in moving))

    def differentiate(ctx: Any, seeds: Sequence[torch.Tensor]) -> tuple[Any, Any]:
        given = [*ctx.saved_tensors, *(seeds[n] for n in pair.differentiable)]
        if pair.scales:  # Inductor can fuse that into what follows, such as a tied weight's sum
            *units, seed = given
            wanted = zip(units, backward.program.outputs, strict=True)
            results = [(unit * seed).to(result.dtype) for unit, result in wanted]
        else:
            results = reverse(given, ctx.numbers)
        return passes.gradients(results), None if source.extra_sizes else []

    reverse = define(f"{name}_backward", backward, run_backward)
    operator = define(name, passes.forward, run, called_as=source)
    torch.library.register_autograd(operator, differentiate, setup_context=save, lib=_library)
    return operator


def watching_results(graph: Callable[..., Any]) -> Callable[..., Any]:
    """Lets backward notice a write to a result that it reads, which eager's user may make.

    Autograd misses one under a checkpoint, and one to a view that Inductor made.
    """

    def call(*args: Any) -> Any:
        results = graph(*args)
        for result in results:
            plain = type(result) is torch.Tensor and torch._C._has_storage(result)
            if plain and (writes := _saved.get(result.untyped_storage())) is not None:
                writes.watch(result)
        return results

    return call
