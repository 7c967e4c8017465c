"""Shrinking a problem to a memory budget, by halving the numbers at the top of its file."""

import ast
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from warpsmith.kernelbench import sources, weights
from warpsmith.kernelbench.verdict import Failed
from warpsmith.measure import trees

COPIES = 8  # two processes, results kept for comparing, and a run in float64
_LEAST_WIDTH = 16  # a smaller argument of the model is more likely a stride or a window


def shrink(code: str, budget: float, dtype: torch.dtype) -> tuple[str, dict[str, int]]:
    """The problem at sizes whose judging fits in `budget` bytes, and those that changed.

    Sizes that leave the model as it is, such as the batch, go first, and the largest first.
    """
    tree = ast.parse(code)
    need, arguments, original = _measure(code, dtype)
    now = original
    while COPIES * need > budget:
        options = []
        for group in _groups(tree):
            old = group[0].value
            _set(group, old // 2)
            try:
                less, changed, named = _measure(ast.unparse(tree), dtype)
            except Exception:  # the sizes no longer agree with each other
                continue
            finally:
                _set(group, old)
            rebuilt = changed != arguments
            if less < need and not (rebuilt and old < _LEAST_WIDTH):
                rank = less > 0.95 * need, old < _LEAST_WIDTH, rebuilt, len(group), -old
                options.append((rank, group, less, changed, named))
        if not options:
            least = f"{COPIES * need / 2**30:.3g} GiB"
            raise Failed(
                "bad_problem", f"its sizes cannot be shrunk to the budget: it needs {least}"
            )
        _, group, need, arguments, now = min(options, key=lambda option: option[0])
        _set(group, group[0].value // 2)
    sizes = {name: value for name, value in now.items() if original.get(name) != value}
    return (code if now is original else ast.unparse(tree)), sizes


def _groups(tree: ast.Module) -> list[list[Any]]:
    """Each number alone, and equal ones together, since they may have to stay equal."""
    numbers = list(_numbers(tree))
    equal = ([n for n in numbers if n.value == value] for value in {n.value for n in numbers})
    return [[number] for number in numbers] + [group for group in equal if len(group) > 1]


def _set(group: list[Any], value: int) -> None:
    for number in group:
        number.value = value


def _numbers(tree: ast.Module) -> Iterator[Any]:
    for statement in tree.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            for node in ast.walk(statement.value):
                if isinstance(node, ast.Constant) and type(node.value) is int and node.value > 3:
                    yield node


class _Largest(TorchFunctionMode):
    """The most elements in the result of any operation."""

    elements = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        sizes = (tensor.numel() for tensor in trees.tensors(result, "").values())
        self.elements = max(self.elements, sum(sizes))
        return result


class _RangesOnCpu(TorchFunctionMode):
    """A constructor may read its settings off a `linspace`, and a meta tensor has no values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        where = {"device": "cpu"} if func is torch.linspace else {}
        return func(*args, **{**(kwargs or {}), **where})


def _measure(code: str, dtype: torch.dtype) -> tuple[int, str, dict[str, int]]:
    """The bytes of one call, the model's arguments and the named sizes. Nothing is allocated."""
    with torch.device("meta"), torch.no_grad():
        problem = sources.run(code, "problem")
        arguments: Any = getattr(problem, "get_init_inputs", list)() or []
        with _RangesOnCpu():
            model = problem.Model(*arguments)
        model, inputs = model.to("meta"), problem.get_inputs()
        with _Largest() as largest:
            outputs = trees.tensors(model(*inputs), "").values()
    if outputs and not any(tensor.numel() for tensor in outputs):
        raise ValueError("its output is empty")  # as a window wider than its input leaves it here
    held = [*trees.tensors(inputs, "").values(), *weights.state(model).values()]
    elements = sum(tensor.numel() for tensor in held) + largest.elements
    plain = {n: v for n, v in vars(problem).items() if isinstance(v, int | tuple | list)}
    named = {p: x for n, v in plain.items() for p, x in trees.walk(v, n) if type(x) is int}
    return elements * dtype.itemsize, repr(arguments), named
