"""This module parses index notation, and points at mistakes in the source."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import lark
from lark import Token, Tree

from tvmsched.errors import ModelError, NodeError

_GRAMMAR = r"""
start: definition*
definition: "def" NAME "(" declared ")" "->" "(" declared ")" "{" (statement ";"?)* "}"
declared: (declaration ("," declaration)*)?
declaration: NAME [arguments] NAME -> typed
    | NAME -> untyped
statement: NAME [arguments] ASSIGN value ("where" clause (","  clause)*)?
clause: NAME "in" either ":" either -> range
    | NAME "=" value -> let
    | "exists" NAME arguments -> exists
arguments: "(" (value ("," value)*)? ")"

?value: either | either "?" value ":" value -> choice
!?either: both | either "||" both -> binary
!?both: equality | both "&&" equality -> binary
!?equality: order | equality ("==" | "!=") order -> binary
!?order: sum | order ("<" | "<=" | ">" | ">=") sum -> binary
!?sum: product | sum ("+" | "-") product -> binary
!?product: factor | product ("*" | "/" | "%") factor -> binary
!?factor: atom | ("-" | "+" | "!") factor -> unary
?atom: NUMBER -> number | NAME -> name | NAME arguments -> call | "(" value ")"

ASSIGN.2: /(\+|\*|min|max)=(?!=)!?|=(?!=)/
NAME: /[A-Za-z_][A-Za-z0-9_]*/
NUMBER: /([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?f?|[0-9]+([eE][-+]?[0-9]+f?)?/
%ignore /\s+/
%ignore /#[^\n]*/
"""
TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"bool": "bool", "int": "int32", "half": "float16", "float": "float32", "double": "float64"},
}
_MOST_CHARACTERS, _MOST_DEPTH, _MOST_STATEMENTS, MOST_AXES = 100_000, 100, 500, 16

Node = Any
"""A Node is one of Lark's trees or tokens."""


@dataclass(frozen=True)
class Declaration:
    name: Token
    dtype: str | None
    shape: Sequence[Node] | None
    """The shape is empty for a scalar."""


@dataclass(frozen=True)
class Statement:
    target: Token
    indices: Sequence[Node]
    operator: Token
    value: Node
    clauses: Sequence[Node]


@dataclass(frozen=True)
class Definition:
    source: str
    name: Token
    inputs: Sequence[Declaration]
    outputs: Sequence[Declaration]
    statements: Sequence[Statement]

    def mistake(self, at: Node, what: str) -> ModelError:
        return ModelError(_pointing(self.source, _position(at), what))

    def misfit(self, at: Node, what: str) -> NodeError:
        """Return the error for a mistake that the def might not have with other sizes."""
        return NodeError(_pointing(self.source, _position(at), what))

    def where(self, at: Node) -> str:
        return _pointing(self.source, _position(at), f"in {self.name}")


def _position(at: Node) -> int:
    return getattr(at if isinstance(at, Token) else at.meta, "start_pos", 0)


def _pointing(source: str, position: int, what: str) -> str:
    start = source.rfind("\n", 0, position) + 1
    line, column = source[start:].partition("\n")[0], position - start
    first = max(column - 70, 0)
    shown = re.sub(r"[^ -~]", lambda x: x[0] if x[0].isprintable() else " ", line[first:][:100])
    number = source.count("\n", 0, position) + 1
    return f"line {number}: {what}\n  {shown.rstrip()}\n  {' ' * (column - first)}^"


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr", propagate_positions=True)


@functools.lru_cache(maxsize=64)
def parse(source: str) -> dict[str, Definition]:
    if len(source) > _MOST_CHARACTERS:
        raise ModelError(f"the source has over {_MOST_CHARACTERS:,} characters: split it")
    try:
        tree = _parser().parse(source)
    except lark.UnexpectedInput as error:
        raise ModelError(_unexpected(source, error)) from None
    waiting: list[tuple[Node, int]] = [(tree, 0)]
    while waiting:
        node, depth = waiting.pop()
        if depth > _MOST_DEPTH:
            what = f"it nests over {_MOST_DEPTH} deep: use several statements"
            raise ModelError(_pointing(source, _position(node), what))
        waiting += ((child, depth + 1) for child in node.children if isinstance(child, Tree))
    found: dict[str, Definition] = {}
    for each in map(functools.partial(_definition, source), tree.children):
        if found.setdefault(str(each.name), each) is not each:
            raise each.mistake(each.name, f"{each.name} is defined twice")
    if not found:
        raise ModelError("the source has no def, such as: def f(float(N) A) -> (B) { B(i) = A(i) }")
    return found


def _unexpected(source: str, error: Any) -> str:
    token = getattr(error, "token", None)
    if token is not None and token.type == "$END":
        return _pointing(source, len(source.rstrip()), "the source ends too soon")
    position = error.pos_in_stream
    seen = source[position] if token is None else str(token)
    hint = ": is constants= missing?" if seen == "{" else ""
    return _pointing(source, position, f"{seen[:30]!r} can't come here{hint}")


def _definition(source: str, tree: Node) -> Definition:
    name, inputs, outputs, *body = tree.children
    blank = Definition(source, name, (), (), ())

    def declaration(node: Node, is_input: bool) -> Declaration:
        if node.data == "untyped":
            if is_input:
                raise blank.mistake(node, "an input needs a type, such as float(N, M)")
            return Declaration(node.children[0], None, None)
        kind, sizes, called = node.children
        if kind not in TYPES:
            raise blank.mistake(kind, f"{kind} is not a type: use one of {', '.join(TYPES)}")
        shape = sizes.children if sizes else [] if is_input else None
        if len(shape or ()) > MOST_AXES:
            raise blank.mistake(sizes, f"a tensor has at most {MOST_AXES} axes")
        return Declaration(called, TYPES[kind], shape)

    def statement(node: Node) -> Statement:
        target, indices, operator, value, *clauses = node.children
        return Statement(target, indices.children if indices else (), operator, value, clauses)

    if len(body) > _MOST_STATEMENTS:
        raise blank.mistake(name, f"a def has at most {_MOST_STATEMENTS} statements")
    given = [declaration(x, True) for x in inputs.children]
    made = [declaration(x, False) for x in outputs.children]
    if not made:
        raise blank.mistake(name, f"{name} needs an output")
    seen = set()
    for each in (*given, *made):
        if each.name in seen:
            raise blank.mistake(each.name, f"{each.name} is declared twice")
        seen.add(each.name)
    return Definition(source, name, given, made, list(map(statement, body)))


def names_in(*nodes: Node) -> list[Token]:
    """Return the names in `nodes` that have no arguments, and so name no tensor or function."""
    trees = (tree for node in nodes if isinstance(node, Tree) for tree in node.iter_subtrees())
    found: list[Any] = [tree.children[0] for tree in trees if tree.data == "name"]
    return sorted(found, key=_position)
