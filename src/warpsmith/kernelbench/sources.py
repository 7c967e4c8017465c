"""Running the text of a problem or a solution, and putting what it raises into words."""

import ast
import random
import re
import sys
import traceback
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch

from warpsmith.kernelbench.verdict import Failed, Reason
from warpsmith.measure.memory import is_out_of_memory

SEED = 42  # KernelBench builds both models after seeding with it
_ILLEGAL = re.compile(r"illegal (memory|instruction|address)|misaligned address|device-side assert")
_WANTS_GPU = re.compile(
    r"not compiled with CUDA|No CUDA GPUs|no NVIDIA driver|0 active drivers|CUDA_HOME"
    r"|Expected a cuda device|must be a CUDA tensor|dummy base class|driver version is insufficient"
)
# The commands of an extension's build, and its folder, would bury the compiler's message.
_BUILD_NOISE = re.compile(r"(\[\d+/\d+\] )?\S+ (-\S+ ){1,4}\S+\.o\.d -.*|/\S+/extensions/\w+/")
_LONGEST = 6000


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def run(code: str, name: str, names: dict[str, Any] | None = None, cpu: bool = False) -> Any:
    """The module that this text makes, from a file in the working folder, since Triton reads it.

    With `names`, it runs among those. With `cpu`, its mentions of CUDA mean the CPU.
    """
    path = Path(f"{name}.py").absolute()
    path.write_text(code, "utf-8", errors="replace")
    tree = ast.parse(code.removeprefix("\ufeff"), str(path))
    module = sys.modules[name] = types.ModuleType(name)
    scope = vars(module) if names is None else names
    scope.update(__name__=name, __file__=str(path))
    exec(compile(_OnCpu().visit(tree) if cpu else tree, path, "exec", dont_inherit=True), scope)
    vars(module).update(scope)
    return module


def has_cuda_source(code: str) -> bool:
    return "__global__" in code


class _OnCpu(ast.NodeTransformer):
    """Most Triton solutions assert `x.is_cuda`, though the interpreter needs no such thing."""

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        node.attr = "is_cpu" if node.attr == "is_cuda" else node.attr
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "cuda":
            node.func.attr, node.args, node.keywords = "cpu", [], []
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        node.value = "cpu" if node.value in ("cuda", "cuda:0") else node.value
        return node


def error_name(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__name__}"


def describe(error: BaseException) -> str:
    """The error, under the lines of the solution or the problem that led to it."""
    folder = f"{Path.cwd()}/"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.startswith(folder)]
    lines = traceback.format_list(frames[-4:]) + traceback.format_exception_only(error)
    if error.__cause__ and str(error.__cause__) not in str(error):
        lines += traceback.format_exception_only(error.__cause__)
    words = _BUILD_NOISE.sub("", "".join(lines).replace(folder, "")).strip()
    half = _LONGEST // 2
    return words if len(words) <= _LONGEST else f"{words[:half]}\n...\n{words[-half:]}"


def blame(error: BaseException, otherwise: Reason, device: torch.device) -> Failed:
    if isinstance(error, Failed):
        return error
    reason, words = otherwise, describe(error)
    if isinstance(error, MemoryError) or (isinstance(error, Exception) and is_out_of_memory(error)):
        reason = "out_of_memory"
    elif _ILLEGAL.search(str(error)):
        reason = "illegal_access"
    elif device.type == "cpu" and _WANTS_GPU.search(str(error)):
        reason = "needs_gpu"
    elif error_name(error).startswith("triton.compiler."):
        reason = "compile_error"
    return Failed(reason, words)
