"""Statements to terms. Python's parser reads the text; nothing in it is ever run."""

import ast
import difflib
import itertools
import keyword
import math
import re
from typing import Any

from warpsmith.base.errors import InputError
from warpsmith.compiler.frontend.math_text import Place, Statement
from warpsmith.compiler.frontend.math_tree import (
    ARITY,
    CASTS,
    COMPARISONS,
    REDUCTIONS,
    Index,
    Line,
    Term,
)

MAX_DEPTH = 100
MAX_OPERATIONS = 4096
MAX_INDICES = 16

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.BitAnd: "bitand", ast.BitOr: "bitor", ast.And: "and",
    ast.Or: "or", ast.Not: "not", ast.Invert: "invert", ast.USub: "neg", ast.Lt: "lt",
    ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip
_ADVICE: dict[type, tuple[str, str]] = {
    ast.BitXor: ("'^' is not an operator here", "write ** for a power, or xor(a, b)"),
    ast.MatMult: ("'@' is not an operator here", "write sum[k](A[i,k] * B[k,j])"),
    ast.Slice: ("there are no slices", "use an index, as in X[i + 1]"),
    ast.Attribute: ("there are no methods or modules", "call functions by name, as in exp(X[i])"),
    ast.Tuple: ("a comma stands outside a call or subscript", "write decimals with a point: 0.5"),
}
_CONSTANTS = {"inf": math.inf, "nan": math.nan, "pi": math.pi}
_RESERVED = {*REDUCTIONS, *ARITY, *CASTS, *_CONSTANTS, "size"}
_EQUALS = re.compile(r"(?<![<>=!])=(?!=)")
_SPLIT = "give a part of it a name on a line of its own"


class Parser:
    """Takes statements one by one. What it gathers is the input of `math_ranges`."""

    def __init__(self) -> None:
        self.lines: dict[str, Line] = {}
        self.inputs: dict[str, Term] = {}
        self.used: set[str] = set()
        self.reads: list[Term] = []
        self.indices: list[Index] = []
        self.declared: dict[str, Term] = {}
        self.borrowed: list[int] = []  # from size(i) where no i is bound
        self.measured: dict[int, tuple[str, int]] = {}  # from size(X, 0)
        self._scope: dict[str, int] = {}
        self._guards: tuple[Term, ...] = ()
        self._serials = itertools.count()
        self._depth = 0

    def statement(self, statement: Statement) -> None:
        signs = [match.start() for match in _EQUALS.finditer(statement.text)]
        if not signs:
            raise statement.place(0).error("this line has no '='", "write it as Y[i] = ...")
        if len(signs) > 1:
            raise statement.place(signs[1]).error(
                "a second '=' in one definition", "compare with ==, and pass arguments by position"
            )
        left, right = statement.part(0, signs[0]), statement.part(signs[0] + 1)
        sign = statement.place(signs[0])
        if not left.text or not right.text:
            raise sign.error("one side of '=' is empty", "write it as Y[i] = ...")
        if left.text[-1] in "+-*/:":
            raise sign.error(
                f"there is no '{left.text[-1]}='",
                "define a new name with '=', and add with sum[k](...)",
            )
        self._scope = {}
        match target := self._parse(left):
            case ast.Call(ast.Name("size"), [ast.Name(name)], []):
                if name in self.declared:
                    raise self._error(target, f"size({name}) is declared twice", "keep one")
                self.declared[name] = self._term(self._parse(right))
            case ast.Name(name):
                self._define(name, [], left.place(0), right)
            case ast.Subscript(ast.Name(name), subscripts):
                self._define(name, _elements(subscripts), left.place(0), right)
            case _:
                raise self._error(target, "the left side is not a name", "write it as Y[i,j] = ...")

    def _define(
        self, name: str, subscripts: list[ast.expr], place: Place, right: Statement
    ) -> None:
        if name in _RESERVED:
            raise place.error(f"{name} is a built-in name", "choose another name")
        if name in self.lines:
            first = self.lines[name].place.number
            raise place.error(f"{name} is already defined on line {first}", "choose a new name")
        indices = self._bind(subscripts)
        term = self._term(self._parse(right))
        if name in self.inputs:
            raise self.inputs[name].place.error(
                f"{name} is read before line {place.number} has defined it",
                "define it on an earlier line, or give the result a new name",
            )
        self.lines[name] = Line(name, indices, term, place)

    def _parse(self, source: Statement) -> ast.expr:
        self._source = source
        try:
            return ast.parse(source.text, mode="eval").body
        except (RecursionError, MemoryError):
            raise _too_deep(source.place(0)) from None
        except SyntaxError as error:
            offset = error.offset - 1 if error.offset else len(source.text)
            word = re.match(r"\w*", source.text[offset:])
            if word and keyword.iskeyword(word[0]):
                cause, fix = f"'{word[0]}' is a reserved word", "choose another name"
            elif "invalid character" in error.msg:
                cause, fix = error.msg, "spell it with plain letters and operators"
            else:
                cause = "this is not a whole expression"
                fix = "look for a missing operand, or a missing operator such as the * in 2 * x"
            raise source.place(offset).error(cause, fix) from None

    def _offset(self, byte: int) -> int:
        text = self._source.text
        return byte if text.isascii() else len(text.encode()[:byte].decode())

    def _place(self, node: ast.expr) -> Place:
        return self._source.place(self._offset(node.col_offset))

    def _error(self, node: ast.expr, cause: str, fix: str) -> InputError:
        return self._place(node).error(cause, fix)

    def _index(self, name: str, node: ast.expr) -> int:
        self.indices.append(Index(name, self._place(node)))
        return len(self.indices) - 1

    def _bind(self, nodes: list[ast.expr]) -> tuple[int, ...]:
        bound = []
        for node in nodes:
            if not isinstance(node, ast.Name) or node.id in _CONSTANTS:
                raise self._error(
                    node, "only the name of an index can stand here", "do arithmetic where you read"
                )
            if node.id in self._scope:
                raise self._error(
                    node, f"index {node.id} is already in use here", "choose a new name"
                )
            if len(self._scope) == MAX_INDICES:
                raise self._error(
                    node, f"more than the limit of {MAX_INDICES} indices at once", _SPLIT
                )
            self._scope[node.id] = self._index(node.id, node)
            bound.append(self._scope[node.id])
        return tuple(bound)

    def _make(self, op: str, node: ast.expr, *args: Term, value: Any = None) -> Term:
        bound = value if op in REDUCTIONS else ()
        free = (value,) if op == "index" else [i for a in args for i in a.free if i not in bound]
        names = [value] * (op == "read") + [name for arg in args for name in arg.names]
        term = Term(
            op,
            args,
            value,
            self._place(node),
            next(self._serials),
            tuple(dict.fromkeys(free)),
            tuple(dict.fromkeys(names)),
            depth=1 + max((arg.depth for arg in args), default=0),
            count=1 + sum(arg.count for arg in args),
            guards=self._guards if op == "read" else (),
        )
        if term.depth > MAX_DEPTH:
            raise _too_deep(term.place)
        if term.count > MAX_OPERATIONS:
            raise term.place.error(
                f"this has more than the limit of {MAX_OPERATIONS:,} operations", _SPLIT
            )
        return term

    def _term(self, node: ast.expr) -> Term:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _too_deep(self._place(node))
        term = self._convert(node)
        self._depth -= 1
        return term

    def _convert(self, node: ast.expr) -> Term:
        match node:
            case ast.Constant(int() | float() as number):
                if isinstance(number, int) and number >= 2**63:
                    raise self._error(node, "this integer needs more than 64 bits", "write a float")
                return self._make("number", node, value=number)
            case ast.Name(name):
                return self._name(name, node)
            case ast.Subscript(ast.Name(name), subscripts):
                return self._read(name, _elements(subscripts), node)
            case ast.Call(ast.Subscript(ast.Name(name), subscripts), args, []):
                return self._reduction(name, _elements(subscripts), args, node)
            case ast.Call(ast.Name(name), args, []):
                return self._call(name, args, node)
            case ast.IfExp(test, body, orelse):
                return self._call("where", [test, body, orelse], node)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._term(operand)
            case ast.UnaryOp(op, operand):
                return self._make(_OPERATORS[type(op)], node, self._term(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self._make(_OPERATORS[type(op)], node, self._term(left), self._term(right))
            case ast.BoolOp(op, values):
                return self._chain(_OPERATORS[type(op)], node, [self._term(v) for v in values])
            case ast.Compare(left, ops, rest) if all(type(op) in _OPERATORS for op in ops):
                sides = [self._compared(side) for side in (left, *rest)]
                pairs = zip(ops, itertools.pairwise(sides), strict=True)
                return self._chain(
                    "and", node, [self._make(_OPERATORS[type(op)], node, *ab) for op, ab in pairs]
                )
            case ast.Subscript(ast.Subscript()):
                raise self._error(node, "two subscripts in a row", "write X[i,j], not X[i][j]")
            case ast.Call(ast.Attribute() as method):
                return self._convert(method)
        kind = type(node.op if isinstance(node, ast.BinOp) else node)
        other = "this is not part of the notation", "use tensors, numbers, operators and functions"
        raise self._error(node, *_ADVICE.get(kind, other))

    def _chain(self, op: str, node: ast.expr, terms: list[Term]) -> Term:
        joined = terms[0]
        for term in terms[1:]:
            joined = self._make(op, node, joined, term)
        return joined

    def _compared(self, node: ast.expr) -> Term:
        """`a < b & c < d` would silently mean `a < (b & c) < d`."""
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr):
            before = self._source.text[: self._offset(node.col_offset)].rstrip()
            after = self._source.text[self._offset(node.end_col_offset or 0) :].lstrip()
            if not (before.endswith("(") and after.startswith(")")):
                raise self._error(
                    node,
                    "& and | bind tighter than a comparison",
                    "write (a < b) & (c < d), or use 'and' and 'or'",
                )
        return self._term(node)

    def _name(self, name: str, node: ast.expr) -> Term:
        if name in self._scope:
            return self._make("index", node, value=self._scope[name])
        if name in _CONSTANTS:
            return self._make("number", node, value=_CONSTANTS[name])
        line = self.lines.get(name)
        if line and not line.indices and self._is_scalar(line.term):
            self.used.add(name)
            return line.term  # a name for a number: it has to promote as a number does
        return self._read(name, [], node)

    def _is_scalar(self, term: Term) -> bool:
        if term.op == "read":
            return not term.args
        return term.op not in REDUCTIONS and all(self._is_scalar(arg) for arg in term.args)

    def _read(self, name: str, subscripts: list[ast.expr], node: ast.expr) -> Term:
        if name in _RESERVED:
            form = f"{name}[j](X[j])" if name in REDUCTIONS else f"{name}(...)"
            fix = "choose another name" if name in _CONSTANTS else f"write {form}"
            raise self._error(node, f"{name} is built in, and is not a tensor", fix)
        if name in self._scope:
            raise self._error(node, f"{name} is an index here, not a tensor", "rename one of them")
        for subscript in subscripts:
            if isinstance(subscript, ast.Name) and subscript.id not in (self._scope | self.lines):
                raise unbound(subscript.id, self._place(subscript))
        term = self._make("read", node, *map(self._term, subscripts), value=name)
        if name in self.lines:
            rank, place = len(self.lines[name].indices), self.lines[name].place
        else:
            first = self.inputs.setdefault(name, term)
            rank, place = len(first.args), first.place
        if len(subscripts) != rank:
            raise self._error(
                node,
                f"{name} has {_count(len(subscripts), 'subscript')} here, "
                f"but {rank} on line {place.number}",
                "give it one subscript for each dimension",
            )
        self.used.add(name)
        self.reads.append(term)
        return term

    def _reduction(
        self, name: str, subscripts: list[ast.expr], args: list[ast.expr], node: ast.expr
    ) -> Term:
        if name not in REDUCTIONS:
            raise self._error(
                node,
                f"{name} is not a reduction",
                f"use one of {', '.join(REDUCTIONS)}, or put * before the bracket",
            )
        if len(args) != 1 or not subscripts:
            raise self._error(node, f"{name} takes indices and one term", f"write {name}[j](X[j])")
        outer = dict(self._scope)
        bound = self._bind(subscripts)
        term = self._term(args[0])
        self._scope = outer
        return self._make(name, node, term, value=bound)

    def _call(self, name: str, args: list[ast.expr], node: ast.expr) -> Term:
        if name == "size":
            return self._size(args, node)
        if name in ("max", "min") and len(args) > 1:
            return self._chain(f"{name}imum", node, [self._term(arg) for arg in args])
        if name in REDUCTIONS:
            raise self._error(
                node, f"{name} needs the index to reduce over", f"write {name}[j](...)"
            )
        if name not in ARITY and name not in CASTS:
            raise self._error(node, f"there is no function {name}", _instead(name))
        if len(args) != (arity := ARITY.get(name, 1)):
            form = "condition, a, b" if name == "where" else ", ".join("xab"[:arity])
            raise self._error(
                node,
                f"{name} takes {_count(arity, 'argument')}, not {len(args)}",
                f"write {name}({form})",
            )
        if name in CASTS:
            return self._make("cast", node, self._term(args[0]), value=CASTS[name])
        if name != "where":
            return self._make(name, node, *map(self._term, args))
        terms, outer = [self._term(args[0])], self._guards
        for branch, holds in zip(args[1:], (True, False), strict=True):
            self._guards = outer + self._facts(terms[0], holds, node)
            terms.append(self._term(branch))
        self._guards = outer
        return self._make("where", node, *terms)

    def _facts(self, term: Term, holds: bool, node: ast.expr) -> tuple[Term, ...]:
        """What is true, piece by piece, where a condition holds or fails."""
        if term.op in (("and", "bitand") if holds else ("or", "bitor")):
            return tuple(fact for arg in term.args for fact in self._facts(arg, holds, node))
        if term.op == "not" or (term.op == "invert" and _is_logical(term)):
            return self._facts(term.args[0], not holds, node)
        return (term if holds else self._make("not", node, term),)

    def _size(self, args: list[ast.expr], node: ast.expr) -> Term:
        match args:
            case [ast.Name(name)] if name in self._scope:
                index = self._scope[name]
            case [ast.Name(name)]:
                index = self._index(name, args[0])
                self.borrowed.append(index)
            case [ast.Name(name), ast.Constant(int(dim))]:
                index = self._index(f"size({name}, {dim})", args[0])
                self.measured[index] = name, dim
            case [ast.Name(name), ast.UnaryOp(ast.USub(), ast.Constant(int(dim)))]:
                index = self._index(f"size({name}, {-dim})", args[0])
                self.measured[index] = name, -dim
            case _:
                raise self._error(
                    node,
                    "size takes an index, or a tensor and a dimension",
                    "write size(i) or size(X, 0)",
                )
        return self._make("size", node, value=index)


def unbound(name: str, place: Place) -> InputError:
    return place.error(
        f"index {name} is neither on the left side nor reduced",
        f"add it to the left side, or reduce over it, as in sum[{name}](...)",
    )


def _instead(name: str) -> str:
    if name in ("softmax", "logsumexp", "log_softmax", "norm", "matmul"):
        return "spell it out with reductions, such as max[j](...) and sum[j](...)"
    if close := difflib.get_close_matches(name.lower(), [*ARITY, *CASTS, *REDUCTIONS, "size"], 1):
        return f"did you mean {close[0]}?"
    return f"read a tensor as {name}[...], or use one of {', '.join(sorted(ARITY))}"


def _is_logical(term: Term) -> bool:
    if term.op in ("bitand", "bitor", "invert"):
        return all(_is_logical(arg) for arg in term.args)
    return term.op in (*COMPARISONS, "and", "or", "not")


def _elements(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _too_deep(place: Place) -> InputError:
    return place.error(f"operations nest deeper than the limit of {MAX_DEPTH}", _SPLIT)
