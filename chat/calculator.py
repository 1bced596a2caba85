"""The calculator. It walks a syntax tree that may hold only arithmetic; nothing is ever passed to `eval`.

It needs no timeout, so it works the same in any thread and on any system. Instead, every operation that could take
long is refused beforehand, from the size that its result would have.
"""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from .notation import to_python

Number = int | float

MAX_CHARS = 1000
MAX_DEPTH = 200  # The deepest nesting of operations.
MAX_DIGITS = 1000
OVERFLOW = "the result is beyond the limit of about 1.8e308 for numbers that are not whole"
TOO_DEEP = f"the expression chains more operations than the limit of {MAX_DEPTH}"


def safe_math_eval(expression: str) -> Number:
    """Return the value of an arithmetic expression. Anything else raises a short ValueError for a model to read."""
    if not isinstance(expression, str):
        raise ValueError("the expression must be text")
    if len(expression) > MAX_CHARS:
        raise ValueError(f"the expression is longer than the limit of {MAX_CHARS} characters")
    source = to_python(expression, FUNCTIONS.keys() | CONSTANTS.keys(), MULTI_ARGUMENT_FUNCTIONS)
    try:
        tree = ast.parse(source, mode="eval")
    except SyntaxError:
        raise ValueError("this is not a complete arithmetic expression") from None
    except (RecursionError, MemoryError):  # Python's parser raises these for deep nesting.
        raise ValueError(TOO_DEEP) from None
    try:
        return _evaluate(tree.body, MAX_DEPTH)
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    except OverflowError:
        raise ValueError(OVERFLOW) from None


def _evaluate(node: ast.expr, depth_left: int) -> Number:
    if depth_left == 0:
        raise ValueError(TOO_DEEP)
    match node:
        case ast.Constant(value=int() | float() as value):
            result = value
        case ast.Name(id=name) if name in CONSTANTS:
            result = CONSTANTS[name]
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            result = _evaluate(operand, depth_left - 1) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in OPERATORS:
            result = OPERATORS[type(sign)](_evaluate(left, depth_left - 1), _evaluate(right, depth_left - 1))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in FUNCTIONS:
            result = _call(name, [_evaluate(argument, depth_left - 1) for argument in arguments])
        case _:
            raise ValueError("only numbers, + - * / // % ** and calls such as sqrt(2) are allowed")
    if isinstance(result, float) and not math.isfinite(result):
        raise ValueError(OVERFLOW)
    _check_digits(_digits(result))
    return result


def _call(name: str, arguments: list[Number]) -> Number:
    try:
        return FUNCTIONS[name](*arguments)
    except TypeError:
        raise ValueError(f"{name} does not take these arguments") from None
    except _TooLarge:
        raise
    except ValueError:
        raise ValueError(f"{name} is not defined for this value") from None


class _TooLarge(ValueError):
    """A result that would have too many digits."""


def _digits(value: Number) -> float:
    return math.log10(abs(value)) if value else 0


def _check_digits(digits: float) -> None:
    if digits >= MAX_DIGITS:
        raise _TooLarge(f"the result would be longer than the limit of {MAX_DIGITS} digits")


def _divide(a: Number, b: Number) -> Number:
    """Divide, keeping an exact quotient of integers as an integer, which may be too large for a float."""
    return a // b if isinstance(a, int) and isinstance(b, int) and a % b == 0 else a / b


def _power(base: Number, exponent: Number) -> Number:
    if abs(base) > 1 and exponent > 0:
        _check_digits(_digits(base) * min(exponent, 1e100))
    if base < 0 and exponent % 1:
        raise ValueError("a negative number to a fractional power is not a real number")
    result: Number = base**exponent
    return result


def _as_int(value: Number) -> int:
    if value % 1:
        raise TypeError
    return int(value)


def _round(value: Number, places: Number | None = None) -> Number:
    if places is None:
        return round(value)
    _check_digits(abs(places))  # Python computes 10 ** places.
    return round(value, _as_int(places))


def _factorial(n: Number) -> int:
    _check_digits(math.lgamma(min(max(n, 0), 1e6) + 1) / math.log(10))
    return math.factorial(_as_int(n))


def _permutations(n: Number, k: Number) -> int:
    if 0 < k <= n:
        _check_digits(min(k, 1e6) * (_digits(n) - math.log10(math.e)))  # There are at least (n / e) ** k.
    return math.perm(_as_int(n), _as_int(k))


def _combinations(n: Number, k: Number) -> int:
    n = _as_int(n)
    k = _as_int(k)
    fewer = min(k, n - k)
    if fewer > 0:
        _check_digits(min(fewer, 1e6) * max(_digits(n) - _digits(fewer), 0.3))  # There are at least (n / k) ** k.
    return math.comb(n, k)


def _least_common_multiple(*values: Number) -> int:
    result = 1
    for value in values:
        result = math.lcm(result, _as_int(value))
        _check_digits(_digits(result))
    return result


CONSTANTS: dict[str, Number] = {"pi": math.pi, "e": math.e, "tau": math.tau}
OPERATORS: dict[type, Callable[[Any, Any], Number]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
MULTI_ARGUMENT_FUNCTIONS: dict[str, Callable[..., Number]] = {
    "min": min,
    "max": max,
    "round": _round,
    "pow": _power,
    "comb": _combinations,
    "perm": _permutations,
    "gcd": lambda *values: math.gcd(*map(_as_int, values)),
    "lcm": _least_common_multiple,
    **{name: getattr(math, name) for name in ("log", "hypot", "atan2", "fmod")},
}
ONE_ARGUMENT_NAMES = (
    "sqrt cbrt exp log2 log10 sin cos tan asin acos atan sinh cosh tanh degrees radians floor ceil trunc fabs isqrt"
)
FUNCTIONS: dict[str, Callable[..., Number]] = {
    **MULTI_ARGUMENT_FUNCTIONS,
    **{name: getattr(math, name) for name in ONE_ARGUMENT_NAMES.split()},
    "abs": abs,
    "ln": lambda value: math.log(value),
    "factorial": _factorial,
}
