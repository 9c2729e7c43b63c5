"""Terms as plain text, as LaTeX and as SymPy expressions."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from prelowd_hpc.discovery.expressions import evaluate
from prelowd_hpc.discovery.terms import AXES, Derivative, Monomial, Part, Term, Variable

Offsets = Mapping[str, float]


def term_text(
    term: Term, field: str, offsets: Offsets | None = None, parameters: Sequence[str] = (), *, latex: bool = False
) -> str:
    """The term's parts in the equation of `field`, such as "(u^2)_x + (u v)_y", without their coefficient."""

    def written(part: Part) -> str:
        given = tuple(factor for factor in part.monomial if factor[0].name in parameters and part.derivative)
        rest = part._replace(monomial=tuple(factor for factor in part.monomial if factor not in given))
        front = [f"{abs(part.weight):.6g}"] * (abs(part.weight) != 1) + [_monomial(given, offsets or {}, latex)] * bool(
            given
        )
        return (r"\," if latex else " ").join([*front, _part(rest, offsets or {}, latex)])

    text = signed_sum([(part.weight, written(part)) for part in term.parts if part.field == field])
    if not term.centred:
        return text
    return rf"{text} - \langle {text} \rangle" if latex else f"{text} - mean({text})"


def signed_sum(items: Sequence[tuple[float, str]]) -> str:
    """The texts, joined by the signs of their numbers."""
    text = "".join(f" {'-' if sign < 0 else '+'} {item}" for sign, item in items)
    return "0" if not text else text[3:] if text[1] == "+" else "-" + text[3:]


def number_text(value: float, *, latex: bool = False) -> str:
    text = f"{value:.5g}"
    return re.sub(r"e\+?(-?)0*(\d+)", r" \\cdot 10^{\1\2}", text) if latex else text


def name_text(name: str, *, latex: bool = False) -> str:
    """A channel's name. In LaTeX one that is longer than a letter is set upright, with special characters escaped."""
    if not latex or (len(name) == 1 and name.isalpha()):
        return name
    return r"\mathrm{" + re.sub(r"[^\w]|_", lambda found: r"\_" if found[0] == "_" else r"\,", name) + "}"


def derivative_text(text: str, letters: str, *, latex: bool = False) -> str:
    """The text with a subscript. A name such as psi_re goes in brackets, to keep its own apart."""
    if not letters:
        return text
    if latex:
        return f"{{{text}}}_{{{letters}}}"
    return f"({text})_{letters}" if "_" in text and not text.startswith("(") else f"{text}_{letters}"


def _letters(derivative: Derivative) -> str:
    return "".join(AXES[axis] for axis in derivative)


def _part(part: Part, offsets: Offsets, latex: bool) -> str:
    if part.derivative and part.degree == 1 and not (only := part.monomial[0][0]).arguments and part.monomial[0][1] > 0:
        return _variable(only._replace(derivative=tuple(sorted(only.derivative + part.derivative))), offsets, latex)
    text = _monomial(part.monomial, offsets, latex)
    return derivative_text(f"({text})", _letters(part.derivative), latex=latex) if part.derivative else text


def _monomial(monomial: Monomial, offsets: Offsets, latex: bool) -> str:
    def factors(sign: int) -> str:
        powers = [(_variable(variable, offsets, latex), sign * power) for variable, power in monomial]
        return (r"\," if latex else " ").join(text if n == 1 else f"{text}^{n}" for text, n in powers if n > 0)

    return (factors(1) or "1") + (f" / {factors(-1)}" if factors(-1) else "")


def _variable(variable: Variable, offsets: Offsets, latex: bool) -> str:
    if variable.arguments:
        import sympy

        symbols = [sympy.Symbol(name_text(name, latex=latex)) for name in variable.arguments]
        shifted = [one - (offsets.get(name) or 0) for one, name in zip(symbols, variable.arguments, strict=True)]
        formula = evaluate(variable.name, shifted, sympy)
        text = sympy.latex(formula) if latex else sympy.sstr(formula, full_prec=False).replace("**", "^")
        return f"({text})" if formula.is_Add else text
    name = name_text(variable.name, latex=latex)
    if variable.potential:
        name = rf"(\nabla^{{-2}} {name})" if latex else f"(laplace^-1 {name})"
    elif (offset := offsets.get(variable.name)) and not variable.derivative:
        name = f"({name} {'-' if offset > 0 else '+'} {abs(offset):.12g})"
    return derivative_text(name, _letters(variable.derivative), latex=latex)


def term_expression(term: Term, field: str, channels: Mapping[str, Any]) -> Any:
    """The same in SymPy, with derivatives left unevaluated. `channels` has the expression for each channel."""
    import sympy

    def differentiated(expression: Any, derivative: Derivative) -> Any:
        return sympy.Derivative(expression, *(sympy.Symbol(AXES[a]) for a in derivative)) if derivative else expression

    def factor(variable: Variable) -> Any:
        if variable.arguments:
            return evaluate(variable.name, [channels.get(one, sympy.Symbol(one)) for one in variable.arguments], sympy)
        value = channels[variable.name]
        value = sympy.Function("inverse_laplacian")(value) if variable.potential else value
        return differentiated(value, variable.derivative)

    total = sum(
        sympy.nsimplify(part.weight)
        * differentiated(sympy.Mul(*(factor(one) ** power for one, power in part.monomial)), part.derivative)
        for part in term.parts
        if part.field == field
    )
    return total - sympy.Function("mean")(total) if term.centred else total
