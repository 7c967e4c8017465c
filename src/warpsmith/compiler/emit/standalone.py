"""Joins a plan's kernels and a function that launches them into one file, free of warpsmith."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from warpsmith.compiler.emit.source import Window, number
from warpsmith.compiler.ir.build import host_value
from warpsmith.compiler.ir.nodes import Expr, Tensor, find
from warpsmith.compiler.ir.ops import OPS
from warpsmith.compiler.ir.printer import signature
from warpsmith.compiler.ir.program import Program
from warpsmith.compiler.schedule.sizes import Sizes, stride_name

if TYPE_CHECKING:
    from warpsmith.compiler.steps import Step

_PYTHON = {
    "add": "({0} + {1})", "sub": "({0} - {1})", "mul": "({0} * {1})", "div": "({0} / {1})",
    "floordiv": "({0} // {1})", "mod": "({0} % {1})", "pow": "({0} ** {1})", "neg": "(-{0})",
    "lt": "({0} < {1})", "le": "({0} <= {1})", "eq": "({0} == {1})", "ne": "({0} != {1})",
    "and": "({0} & {1})", "or": "({0} | {1})", "not": "(not {0})", "where": "({1} if {0} else {2})",
    "maximum": "max({0}, {1})", "minimum": "min({0}, {1})", "abs": "abs({0})", "opaque": "{0}",
    "sqrt": "({0} ** 0.5)", "rsqrt": "({0} ** -0.5)",
}  # fmt: skip
_IS_LIKE = """def is_like(tensor, dtype, shape, strides):
    steps = zip(shape, tensor.stride(), strides)
    laid_out = all(n < 2 or found == wanted for n, found, wanted in steps)
    return tensor.dtype == dtype and list(tensor.shape) == shape and laid_out"""


class Parts:
    """The imports and the definitions of a file, each once."""

    def __init__(self) -> None:
        self.imports = {"import torch": None}
        self.definitions: dict[str, str] = {}  # by their code, whatever their comments

    def add(self, module: str) -> None:
        lines, start = module.splitlines(), 0
        for statement in ast.parse(module).body:
            text = "\n".join(lines[start : statement.end_lineno]).strip()
            start = statement.end_lineno or start
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self.imports[text] = None
            elif not isinstance(statement, ast.Expr):  # a module's docstring
                self.definitions.setdefault(ast.dump(statement), text)

    def add_kernels(self, steps: Sequence["Step"]) -> None:
        for step in steps:
            for text in step.definitions():
                self.add(text)

    def __str__(self) -> str:
        return "\n\n\n".join(["\n".join(self.imports), *self.definitions.values()]) + "\n"


def standalone(
    steps: Sequence["Step"],
    program: Program,
    sizes: Sizes,
    shaped: Mapping[str, tuple[int, int]],
    parameters: Sequence[str],
    fixed: Mapping[str, int],
) -> str:
    parts = Parts()
    parts.add_kernels(steps)
    parts.add(_IS_LIKE)
    launcher = Launcher(program, sizes)
    parts.add(
        "\n".join([*launcher.checking(steps, shaped, parameters, fixed), *launcher.body(steps)])
    )
    return str(parts)


class Launcher:
    """Prints the function that runs a plan. With `static`, its sizes are the example's."""

    def __init__(self, program: Program, sizes: Sizes, static: bool = False) -> None:
        self.program, self.sizes, self.static = program, sizes, static
        self.names = {tensor: tensor.name for tensor in program.inputs}

    def python(self, expr: Expr) -> str:
        if expr.op == "const":
            return number(expr.value)
        if self.static:
            return number(host_value(expr, self.sizes.values))
        if expr.op == "size":
            return str(expr.value)
        args = [self.python(arg) for arg in expr.args]
        if expr.op == "cast":
            return f"{'float' if expr.dtype.is_floating_point else 'int'}({args[0]})"
        if expr.op == "round":
            return f"torch.tensor({args[0]}).to({expr.value}).item()"
        if expr.op not in _PYTHON:
            pairs = zip(args, expr.args, strict=True)
            tensors = (f"torch.tensor({text}, dtype={arg.dtype})" for text, arg in pairs)
            return f"({OPS[expr.op].torch.format(*tensors)}).item()"
        return _PYTHON[expr.op].format(*args)

    def listed(self, exprs: Sequence[Expr]) -> str:
        return f"[{', '.join(map(self.python, exprs))}]"

    def tensor(self, tensor: Tensor | Window) -> str:
        if isinstance(tensor, Tensor):
            return self.names[tensor]
        base = self.names[tensor.tensor]
        box = f"{self.listed([axis.extent for axis in tensor.axes])}, {self.listed(tensor.strides)}"
        return f"{base}.as_strided({box}, {base}.storage_offset() + {self.python(tensor.offset)})"

    def checking(
        self,
        steps: Sequence["Step"],
        shaped: Mapping[str, tuple[int, int]],
        parameters: Sequence[str],
        fixed: Mapping[str, int],
    ) -> Iterator[str]:
        """The head of a function that takes any sizes which the plan serves."""
        inputs = self.program.inputs
        default = "cuda" if any(step.emitter != "torch" for step in steps) else "cpu"
        yield f"def run({', '.join(parameters)}):"
        yield f'    """Takes {"; ".join(map(signature, inputs)) or "no tensors"}."""'
        yield f"    device = {f'{inputs[0].name}.device' if inputs else repr(default)}"
        yield from (f"    {name} = in{n}.shape[{dim}]" for name, (n, dim) in shaped.items())
        for tensor in inputs:
            free = {size.value for size in find(self.sizes.strides_of(tensor), "size")}
            for dim in range(len(tensor.shape)):
                if stride_name(tensor, dim) in free:
                    yield f"    {stride_name(tensor, dim)} = {tensor.name}.stride({dim})"
        yield "    # The kernels rely on these."
        for tensor in inputs:
            name, strides = tensor.name, self.listed(self.sizes.strides_of(tensor))
            shape = self.listed(tensor.shape)
            yield f"    assert is_like({name}, {tensor.dtype}, {shape}, {strides})"
        yield from (f"    assert {name} == {value}" for name, value in fixed.items())
        yield from (f"    assert {self.python(guard)}" for guard in self.sizes.guards)

    def body(self, steps: Sequence["Step"]) -> Iterator[str]:
        outputs = self.program.outputs
        last = {t: step for step in steps for t in step.tensors() if t not in self.program.inputs}
        for step in steps:
            yield from self._allocate(step.kernel.written())
            yield from (f"    {line}" for line in step.call(self))
            spent = [self.names[t] for t, at in last.items() if at is step and t not in outputs]
            if spent and step is not steps[-1]:
                yield f"    del {', '.join(spent)}"
        yield from self._allocate(outputs)
        yield f"    return {', '.join(self.names[tensor] for tensor in outputs)}{',' * self.static}"

    def _allocate(self, tensors: Sequence[Tensor]) -> Iterator[str]:
        for tensor in tensors:
            if tensor not in self.names:
                name = self.names[tensor] = tensor.name.replace(".", "_")
                layout = (
                    f"{self.listed(tensor.shape)}, {self.listed(self.sizes.strides_of(tensor))}"
                )
                kind = f"dtype={tensor.dtype}, device=device"
                yield f"    {name} = torch.empty_strided({layout}, {kind})"
