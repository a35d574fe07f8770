"""Values that the source spells out, as in `DT = 1 / 100`.

These are the only variables whose value at import is known for certain. One that still has that value need
not travel, and one that has another was changed on purpose.
"""

import ast
import marshal
import operator
from collections.abc import Callable
from typing import Any

_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_LARGEST_EXPONENT = 1024


class NotLiteral(Exception):
    """The source computes the value, or does not make it at all."""


def literal_of(statement: ast.stmt) -> object:
    """Return the value that an assignment spells out, or raise `NotLiteral`."""
    match statement:
        case ast.Assign(targets, value) if all(isinstance(target, ast.Name) for target in targets):
            return evaluate(value)
        case ast.AnnAssign(ast.Name(), _, value) if value is not None:
            return evaluate(value)
    raise NotLiteral


def evaluate(node: ast.expr) -> object:
    """Do as `ast.literal_eval` does, and also arithmetic on numbers. Raises `NotLiteral`."""
    try:
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            left, right = evaluate(node.left), evaluate(node.right)
            if not (isinstance(left, int | float) and isinstance(right, int | float)):
                raise NotLiteral
            if isinstance(node.op, ast.Pow) and abs(right) > _LARGEST_EXPONENT:
                raise NotLiteral
            return _ARITHMETIC[type(node.op)](left, right)
        return ast.literal_eval(node)
    except (ValueError, TypeError, ArithmeticError):
        raise NotLiteral from None


def is_literally(literal: Any, value: Any) -> bool:
    """Whether a value is the literal. Unlike `==`, this tells 1 from 1.0 and minds a dictionary's order."""
    if type(literal) is not type(value):
        return False
    if isinstance(literal, set):
        return literal == value and sorted(map(repr, literal)) == sorted(map(repr, value))
    if isinstance(literal, list | tuple | dict) and len(literal) != len(value):
        return False
    try:
        # Version 2 of the format does not record which objects are one and the same.
        return marshal.dumps(literal, 2) == marshal.dumps(value, 2)
    except ValueError:
        return False  # it holds more than literals
