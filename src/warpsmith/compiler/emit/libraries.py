"""Copies from a library of device functions just those that a kernel needs."""

import ast
import functools
import re
from importlib import resources


@functools.cache
def _parts(module: str) -> dict[str, str]:
    """The text of each function and constant. The module is read, never imported."""
    package, _, name = module.rpartition(".")
    text = resources.files(package).joinpath(f"{name}.py").read_text(encoding="utf-8")
    lines, parts = text.splitlines(keepends=True), {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef):
            parts[node.name] = "".join(lines[node.decorator_list[0].lineno - 1 : node.end_lineno])
        elif isinstance(node, ast.Assign):
            parts[ast.unparse(node.targets[0])] = ast.unparse(node) + "\n"
    return parts


def parts_of(module: str, code: str) -> list[str]:
    """What `code` mentions of a library, and what that mentions in turn."""
    parts = _parts(module)
    wanted: set[str] = set()
    texts = [code]
    for text in texts:
        words = re.findall(r"(?<![\w.])\w+", re.sub(r"#.*", "", text))
        fresh = parts.keys() & set(words) - wanted
        wanted |= fresh
        texts += (parts[name] for name in fresh)
    return [text for name, text in parts.items() if name in wanted]
