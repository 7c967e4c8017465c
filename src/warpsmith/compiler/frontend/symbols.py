"""PyTorch's symbolic sizes as IR expressions."""

import functools
from collections import defaultdict
from typing import Any

import sympy
import torch
from torch._guards import CompileContext
from torch.fx.experimental import symbolic_shapes

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import INDEX, Expr

_OPERATIONS = {
    "Add": "add", "Mul": "mul", "Max": "maximum", "Min": "minimum",
    "FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod", "PythonMod": "mod",
}  # fmt: skip
_FLOAT_OPERATIONS = {
    "IntTrueDiv": "div",
    "FloatTrueDiv": "div",
    "FloatPow": "pow",
    "OpaqueUnaryFn_sqrt": "sqrt",
}
MOST_SETTINGS = 3  # values of one float that each get a graph; Dynamo gives up after eight graphs
# For each of Dynamo's frames, the values that each symbolic float has had.
_settings: dict[object, dict[str, set[Any]]] = defaultdict(dict)


def _keeps_changing(value: torch.SymFloat | torch.SymBool) -> bool:
    compiling = CompileContext.current_compile_id()
    if compiling is None:
        return False
    if compiling.frame_compile_id == 0:
        _settings.pop(compiling.frame_id, None)  # frames are numbered afresh after a reset
    seen = _settings[compiling.frame_id].setdefault(str(value.node.expr), set())
    seen.add(value.node.hint)
    return len(seen) > MOST_SETTINGS


class Symbols:
    """`examples` has the traced value of each size that the graph's inputs supply."""

    def __init__(self) -> None:
        self.examples: dict[str, int] = {}

    def supply(self, value: Any) -> str | None:
        """Note that an input of the graph has this value; return its name if it is a new size."""
        if not isinstance(value, torch.SymInt) or not isinstance(value.node.expr, sympy.Symbol):
            return None
        name = str(value.node.expr)
        # The IR takes sizes to be positive. For a plain integer argument that adds a guard.
        if name in self.examples or value.node.hint is None or not value >= 1:
            return None
        self.examples[name] = int(value.node.hint)
        return name

    def convert(self, value: Any) -> Any:
        """A symbolic number as an expression, or as a plain number where it is one."""
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        try:
            expr = self._convert(value.node.expr)
        except Unsupported:
            if isinstance(value, torch.SymInt) or value.node.hint is None:
                raise
            if _keeps_changing(value):
                raise Unsupported("it takes a float that changes from call to call") from None
            return symbolic_shapes.guard_scalar(value)  # a setting such as a scale: compile for it
        return expr.value if expr.op == "const" else expr

    def size(self, value: int | torch.SymInt) -> Expr:
        found = self.convert(value)
        return found if isinstance(found, Expr) else build.const(found)

    def example(self, value: Expr | float) -> int:
        return int(build.host_value(value, self.examples) if isinstance(value, Expr) else value)

    def _convert(self, expr: Any) -> Expr:
        name = type(expr).__name__
        if isinstance(expr, sympy.Integer):
            return build.const(int(expr))
        if isinstance(expr, sympy.Float):
            return build.const(float(expr), torch.float64)
        if isinstance(expr, sympy.Symbol) and str(expr) in self.examples:
            return build.size(str(expr))
        args = [self._convert(arg) for arg in expr.args]
        if name in ("Pow", "PowByNatural") and args[1].op == "const" and args[1].value in (2, 3, 4):
            return build.product([args[0]] * int(args[1].value), args[0].dtype)
        if (
            name == "ToFloat"
            or name in _FLOAT_OPERATIONS
            or any(arg.dtype != INDEX for arg in args)
        ):
            args = [build.cast(arg, torch.float64) for arg in args]
        if name == "ToFloat":
            return args[0]
        if name in _FLOAT_OPERATIONS:
            return build.apply(_FLOAT_OPERATIONS[name], *args)
        if name in _OPERATIONS:
            return functools.reduce(functools.partial(build.apply, _OPERATIONS[name]), args)
        raise Unsupported(f"a size that depends on {expr}")
