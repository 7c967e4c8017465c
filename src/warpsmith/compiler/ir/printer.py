"""The IR as text, in the notation of `warpsmith.kernel`."""

from collections import Counter
from collections.abc import Sequence

from warpsmith.compiler.ir.nodes import BINDERS, Expr, Tensor, postorder
from warpsmith.compiler.ir.program import Program

_INFIX = {
    "or": ("|", 2), "xor": ("^", 3), "and": ("&", 4),
    "lt": ("<", 1), "le": ("<=", 1), "eq": ("==", 1), "ne": ("!=", 1),
    "add": ("+", 5), "sub": ("-", 5),
    "mul": ("*", 6), "div": ("/", 6), "floordiv": ("//", 6), "mod": ("%", 6),
}  # fmt: skip
_ATOM = 9


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


class Printer:
    """Prints expressions. What is long and used twice gets a name and a line in `lines`."""

    def __init__(self, roots: Sequence[Expr] = (), names: dict[Expr, str] | None = None) -> None:
        self.uses = Counter(arg for expr in postorder(roots) for arg in expr.args) + Counter(roots)
        self.texts = {expr: (name, _ATOM) for expr, name in (names or {}).items()}
        self.lines: list[str] = []
        self.named = 0

    def __call__(self, root: Expr) -> str:
        for expr in postorder([root], lambda e: e not in self.texts):
            if expr in self.texts:
                continue
            text, level = self._format(expr)
            if len(text) > (24 if self.uses[expr] > 1 else 400) and expr.op != "load":
                self.named += 1
                self.lines.append(f"${self.named} = {text}")
                text, level = f"${self.named}", _ATOM
            self.texts[expr] = text, level
        return self.texts[root][0]

    def take(self) -> list[str]:
        """The lines that named things since the last call."""
        lines, self.lines = self.lines, []
        return lines

    def _operand(self, expr: Expr, level: int) -> str:
        text, own = self.texts[expr]
        return text if own >= level else f"({text})"

    def _format(self, expr: Expr) -> tuple[str, int]:
        op, value = expr.op, expr.value
        args = [self.texts[arg][0] for arg in expr.args]
        if op in _INFIX:
            symbol, level = _INFIX[op]
            left, right = expr.args
            return (
                f"{self._operand(left, max(level, 2))} {symbol} {self._operand(right, level + 1)}",
                level,
            )
        if op in ("neg", "not"):
            return ("-" if op == "neg" else "~") + self._operand(expr.args[0], 7), 7
        if op in ("const", "size", "var", "param"):
            return str(value), _ATOM
        if op == "axis":
            return (f"{value}_{args[0]}" if value[0] == "r" and args[0].isalnum() else value), _ATOM
        if op == "load":
            return f"{value.name}[{', '.join(args)}]", _ATOM
        if op in BINDERS:
            return f"{value[0]}[{args[0]}]({', '.join(args[1:])})", _ATOM
        if op in ("scan", "along"):
            return f"running_{value[0]}[{args[0]}]({args[1]})", _ATOM
        name = {"cast": dtype_name(expr.dtype), "round": dtype_name(value)}.get(op, op)
        return f"{name}({', '.join(args)})", _ATOM


def show(expr: Expr) -> str:
    printer = Printer([expr])
    text = printer(expr)
    return f"{text}  where {'; '.join(printer.lines)}" if printer.lines else text


def signature(tensor: Tensor) -> str:
    return f"{tensor.name}: {dtype_name(tensor.dtype)}[{', '.join(map(show, tensor.shape))}]"


def show_program(program: Program) -> str:
    lines = [f"input {signature(tensor)}" for tensor in program.inputs]
    for definition in program.definitions:
        left = f"{definition.tensor.name}[{', '.join(axis.value for axis in definition.axes)}]"
        note = f"  # {definition.source}" if definition.source else ""
        lines.append(f"{left} = {show(definition.body)}{note}")
    return "\n".join([*lines, *(f"output {signature(tensor)}" for tensor in program.outputs)])


def fingerprint(program: Program) -> str:
    """Text that differs wherever two programs do, their source lines apart."""
    roots = [e for tensor in program.inputs for e in tensor.shape]
    roots += [e for d in program.definitions for e in (*d.axes, d.body)]
    numbers = {expr: n for n, expr in enumerate(postorder(roots))}
    lines = [
        f"{e.op} {signature(e.value) if e.op == 'load' else e.value} {e.dtype} "
        f"{[numbers[arg] for arg in e.args]}"
        for e in numbers
    ]
    lines += [f"{signature(d.tensor)} {numbers[d.body]} {d.role}" for d in program.definitions]
    lines += [signature(tensor) for tensor in (*program.inputs, *program.outputs)]
    return "\n".join([*lines, str((program.orders, program.exact))])
