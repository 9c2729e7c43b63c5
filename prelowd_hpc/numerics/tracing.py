"""Pointwise arithmetic recorded as a straight-line program, which torch runs or `kernels.compiler` compiles.

A formula is written once, in plain Python on `Value`s. Recording it drops products with zero, computes a repeated
subexpression once, and leaves out what no result needs. A program holds numbers and the names of `OPERATIONS` alone.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

FUNCTIONS = ("sin", "cos", "tan", "exp", "log", "sqrt", "tanh", "sinh", "cosh", "atan", "abs", "sign", "pow")
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "if_positive": lambda test, then, otherwise: torch.where(test > 0, then, otherwise),
    **{name: getattr(torch, name) for name in FUNCTIONS},
}

Number: TypeAlias = "Value | float"


class Instruction(NamedTuple):
    operation: str  # one of OPERATIONS, or "input", "parameter" or "constant"
    operands: tuple[int, ...] = ()  # the places of earlier instructions
    literal: float = 0  # an input's or a parameter's index, or a constant


class Value:
    """A number that is not known yet. Arithmetic on it appends instructions to its tape."""

    def __init__(self, tape: dict[Instruction, int], instruction: Instruction) -> None:
        self.tape, self.place = tape, tape.setdefault(instruction, len(tape))

    def __add__(self, other: Number) -> "Value":
        return self if other == 0 else apply("add", self, other)

    def __sub__(self, other: Number) -> "Value":
        return self if other == 0 else apply("subtract", self, other)

    def __rsub__(self, other: float) -> Number:
        return -self if other == 0 else apply("subtract", other, self)

    def __mul__(self, other: Number) -> Number:
        return 0.0 if other == 0 else self if other == 1 else apply("multiply", self, other)

    def __truediv__(self, other: Number) -> Number:
        return apply("divide", self, other) if isinstance(other, Value) else self * (1 / other)

    def __rtruediv__(self, other: float) -> "Value":
        return apply("divide", other, self)

    def __pow__(self, power: Number) -> Number:
        if isinstance(power, Value) or 2 * power % 1 or abs(power) > 16:
            return apply("pow", self, power)
        if power < 0:
            return (1 / self) ** -power
        return self ** (power - 1) * self if power >= 1 else apply("sqrt", self) if power else 1.0

    def __rpow__(self, base: float) -> "Value":
        return apply("pow", base, self)

    def __neg__(self) -> Number:
        return self * -1

    def __pos__(self) -> "Value":
        return self

    def __abs__(self) -> "Value":
        return apply("abs", self)

    __radd__, __rmul__ = __add__, __mul__


def apply(operation: str, *operands: Number) -> Value:
    """Record one of `OPERATIONS`. At least one operand must be a `Value`."""
    tape = next(one.tape for one in operands if isinstance(one, Value))
    places = [_recorded(tape, one).place for one in operands]
    return Value(tape, Instruction(operation, tuple(sorted(places) if operation in ("add", "multiply") else places)))


def computed(operation: str, *operands: Number) -> Number:
    """Like `apply`, but plain numbers give a plain number."""
    if any(isinstance(one, Value) for one in operands):
        return apply(operation, *operands)
    return OPERATIONS[operation](*(torch.tensor(one, dtype=torch.float64, device="cpu") for one in operands)).item()


TRACED = SimpleNamespace(**{name: functools.partial(computed, name) for name in FUNCTIONS})  # like the module math


def _recorded(tape: dict[Instruction, int], number: Number) -> Value:
    return number if isinstance(number, Value) else Value(tape, Instruction("constant", literal=float(number)))


@dataclass(frozen=True)
class Complex:
    """A complex number whose parts are traced."""

    real: Number
    imag: Number

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Complex | Number") -> "Complex":
        if not isinstance(other, Complex):
            return Complex(self.real * other, self.imag * other)
        return Complex(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    __rmul__ = __mul__


def from_parts(parts: Sequence[Number]) -> list[Complex]:
    """From real and imaginary parts by turns."""
    return list(map(Complex, parts[::2], parts[1::2]))


def to_parts(numbers: Iterable[Complex]) -> list[Number]:
    """The inverse of `from_parts`."""
    return [part for one in numbers for part in (one.real, one.imag)]


class Program(NamedTuple):
    """Instructions in the order in which they run, by their places, and the places of the results."""

    instructions: tuple[tuple[int, Instruction], ...]
    outputs: tuple[int, ...]

    @property
    def inputs(self) -> list[int]:
        """The indices of the inputs that it reads."""
        return [int(one.literal) for _, one in self.instructions if one.operation == "input"]

    def taking(self, inputs: Sequence[int]) -> "Program":
        """The same program for a list of just these inputs, which must hold all that it reads."""
        instructions = (
            (place, one._replace(literal=inputs.index(int(one.literal))) if one.operation == "input" else one)
            for place, one in self.instructions
        )
        return self._replace(instructions=tuple(instructions))

    def __call__(self, inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> Tensor:
        """Run it in torch, differentiably and on any device.

        Args:
            inputs: Of one shape.
            parameters: They broadcast against the inputs.

        Returns:
            The results, (outputs, *shape).
        """
        values, given = dict[int, Tensor](), {"input": inputs, "parameter": parameters}
        last_use = {operand: place for place, one in self.instructions for operand in one.operands}
        for place, (operation, operands, literal) in self.instructions:
            if operation in given:
                values[place] = given[operation][int(literal)]
            elif operation == "constant":
                values[place] = inputs[0].new_full((), literal)
            else:
                values[place] = OPERATIONS[operation](*(values[operand] for operand in operands))
            for operand in operands:
                if last_use[operand] == place and operand not in self.outputs:
                    values.pop(operand, None)
        return torch.stack([values[place].expand_as(inputs[0]) for place in self.outputs])


def trace(function: Callable[..., Sequence[Number]], inputs: Sequence[int], parameters: int) -> Program:
    """Record a pointwise function.

    Args:
        function: Takes a list of the parameters, and then a list for each group of inputs.
        inputs: The size of each group. The program takes all groups as one sequence.
        parameters: How many there are. They are the same at all points.
    """
    tape: dict[Instruction, int] = {}
    uniform = [Value(tape, Instruction("parameter", literal=index)) for index in range(parameters)]
    varying = (Value(tape, Instruction("input", literal=index)) for index in range(sum(inputs)))
    results = function(uniform, *([next(varying) for _ in range(size)] for size in inputs))
    outputs = tuple(_recorded(tape, one).place for one in results)
    needed = set(outputs)
    for instruction, place in reversed(tape.items()):
        if place in needed:
            needed.update(instruction.operands)
    return Program(tuple((place, one) for one, place in tape.items() if place in needed), outputs)
