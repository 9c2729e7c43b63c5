"""Pointwise functions such as `sin(u)`, read from text without running it."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from prelowd_hpc.errors import InputError

FUNCTIONS = ("sin", "cos", "tan", "exp", "log", "sqrt", "tanh", "sinh", "cosh", "atan", "abs", "sign")

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def evaluate(formula: str, arguments: Sequence[Any], library: Any) -> Any:
    """The value of a formula in the placeholders a0, a1, ...

    Args:
        formula: Arithmetic on numbers, placeholders and `FUNCTIONS`. Anything else is refused.
        arguments: What the placeholders stand for: tensors, or SymPy expressions.
        library: The module that supplies the functions, `torch` or `sympy`.
    """
    names = {f"a{place}": argument for place, argument in enumerate(arguments)} | {"pi": math.pi}

    def value(node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.Name(id=name) if name in names:
                return names[name]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(operand))
            case ast.Call(ast.Name(id=name), [argument], []) if name.lower() in FUNCTIONS:
                inner, name = value(argument), name.lower()
                if name == "abs":
                    return abs(inner)
                return getattr(math if isinstance(inner, int | float) and name != "sign" else library, name)(inner)
        raise InputError(f"{ast.unparse(node)} cannot be part of a term. Use + - * / ^ and {', '.join(FUNCTIONS)}.")

    return value(_syntax_tree(formula))


def parse(text: str, offsets: dict[str, float]) -> tuple[str, tuple[str, ...]]:
    """A user's term as a formula in placeholders, and the names that these stand for.

    Args:
        text: Such as "u / (0.3 + u)".
        offsets: For each name that may occur, what was subtracted from the data. The formula adds it back.
    """
    import sympy

    tree, names = _syntax_tree.__wrapped__(text.replace("^", "**")), list[str]()
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node not in called and (node.id != "pi" or "pi" in offsets):
            if node.id not in offsets:
                raise InputError(f"The term {text!r} names {node.id}, and the data has {', '.join(offsets)}.")
            names += [node.id] * (node.id not in names)
            node.id = f"a{names.index(node.id)}"
    if not names:
        raise InputError(f"The term {text!r} is a constant, which the library has. Name one of {', '.join(offsets)}.")
    shifted = [symbol + (offsets[name] or 0) for symbol, name in zip(_placeholders(len(names)), names, strict=True)]
    return str(evaluate(ast.unparse(tree), shifted, sympy)), tuple(names)


@functools.cache
def partial_derivative(formula: str, count: int, place: int) -> str:
    """The derivative of a formula in `count` placeholders with respect to one of them."""
    import sympy

    symbols = _placeholders(count)
    derivative = sympy.diff(evaluate(formula, symbols, sympy), symbols[place])
    return str(derivative.replace(sympy.DiracDelta, lambda *_: 0))


def _placeholders(count: int) -> list[Any]:
    import sympy

    return [sympy.Symbol(f"a{place}", real=True) for place in range(count)]


@functools.cache
def _syntax_tree(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise InputError(f"The term {text!r} is no formula: {error.msg}. Write it like 'u / (1 + u^2)'.") from None
