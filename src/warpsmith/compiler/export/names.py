"""Keeps generated code from sharing a global name with the source that it is put beside."""

import ast
import builtins
import io
import itertools
import tokenize


def apart(ours: str, theirs: str, kept: str) -> str:
    """Our text, with other names for those that mean something else in theirs, `kept` aside."""
    own, taken, given = _bindings(ours), _bindings(theirs), set(vars(builtins))
    tokens = list(tokenize.generate_tokens(io.StringIO(ours).readline))
    hidden = {token.string for token in tokens} & given & set(taken) - set(own)
    clashing = {n for n in own if n in given or (n in taken and not own[n] == taken[n] != "")}
    renamed, lines = (clashing | hidden) - {kept}, ours.splitlines(keepends=True)
    for before, token in reversed(list(itertools.pairwise(tokens))):
        if token.string in renamed and before.string not in (".", "from"):
            row, end = token.end
            line = lines[row - 1]
            imported = line.startswith(("import ", "from ")) and before.string != "as"
            alias = f" as {token.string}" if imported else ""
            lines[row - 1] = f"{line[:end]}{alias}_fused{line[end:]}"
    return "".join([*(f"from builtins import {n} as {n}_fused\n" for n in sorted(hidden)), *lines])


def _bindings(source: str) -> dict[str, str]:
    """Each global name, with what it imports, if anything."""
    found: dict[str, str] = {}
    pending: list[ast.AST] = [ast.parse(source)]
    for node in pending:
        if isinstance(node, ast.Import):
            for alias in node.names:
                module = alias.name if alias.asname else alias.name.partition(".")[0]
                found[alias.asname or module] = module
        elif isinstance(node, ast.ImportFrom):
            found |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found[node.name] = ""
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found[node.id] = ""
        else:
            pending += ast.iter_child_nodes(node)
    return found
