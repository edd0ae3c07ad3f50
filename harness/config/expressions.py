"""The parser of expressions on signals. It checks units and emits code for the evaluator, and never calls `eval`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from twinrig.config.messages import suggest
from twinrig.config.units import NO_DIMENSION, NUMBER, UNIT_NAME, Dimension, Quantity, dimension_of, parse_quantity
from twinrig.loop.axis import State
from twinrig.loop.evaluator import Op
from twinrig.util.errors import ConfigError

MAX_NESTING = 20  # up to three operands are pending at each level, and the evaluator's stack holds 64
MAX_CHARACTERS = 2000  # bounds the code that the tick evaluates
MAX_EXPANDED_CHARACTERS = 50_000  # with a line for each member of its vectors
_COMPARISONS = {"<=": Op.AT_MOST, "<": Op.BELOW, ">=": Op.AT_LEAST, ">": Op.ABOVE, "==": Op.EQUAL, "!=": Op.UNEQUAL}
_FUNCTIONS = {"abs": Op.ABS, "sqrt": Op.SQRT, "min": Op.MIN, "max": Op.MAX}
_CONSTANTS = {state.name.lower(): float(state) for state in State}
_SYNONYMS = {"speed": "velocity", "rpm": "velocity", "angle": "position", "voltage": "bus_voltage"}
_RESERVED = "|".join(["and", "or", "not", "time", *_FUNCTIONS.keys() - {"min"}])
_FACTOR = rf"(?!(?:{_RESERVED})\b)(?>{UNIT_NAME})(?![\w.(])(?:\^-?\d|[²³])?"
_TOKEN = re.compile(
    rf"\s*(?:(?P<hex>0[xX][0-9a-fA-F]+)|(?P<quantity>{NUMBER}(?:\s*/?{_FACTOR}(?:[*/·]{_FACTOR})*)?)"
    r"|(?P<name>[A-Za-z_]\w*(?:\.\w+)*(?:\[\d{1,9}\])?)|(?P<symbol><=|>=|==|!=|\S))"
)
# max(a, 0,5) has commas with and without a space, so one may be a decimal comma.
_DECIMAL_COMMA = re.compile(r"[(,]\s*-?\d+,\d[^(),]*,\s|,\s+-?\d+,\d")
_COMMA_IN_NUMBER = re.compile(r"(?<![\w.])\d+,\d+")
_TO_ASCII = str.maketrans({"≤": "<=", "≥": ">=", "≠": "!=", "\N{MINUS SIGN}": "-"})


@dataclass(frozen=True)
class Expression:
    """A parsed expression, as postfix code."""

    text: str
    code: tuple[tuple[Op, float], ...]  # a SIGNAL's operand is its index in `signals`
    signals: tuple[str, ...]
    unit: str  # of its value or its margin; empty if it has none, or mixes several


@dataclass(frozen=True)
class _Term:
    """The type of a subexpression."""

    dimension: Dimension | None  # None for a condition whose parts have different units
    is_condition: bool = False


def names_in(text: str) -> set[str]:
    """Return every name in an expression, including functions and keywords."""
    return {token["name"] for token in _TOKEN.finditer(text) if token["name"]}


def tokens_of(text: str) -> list[re.Match[str]]:
    """Return an expression's tokens. Each has one of the groups `hex`, `quantity`, `name` and `symbol`."""
    return list(_TOKEN.finditer(text))


def quantities_in(text: str) -> list[Quantity]:
    """Return the constants of an expression that is known to parse."""
    tokens = _TOKEN.finditer(text.translate(_TO_ASCII))
    return [parse_quantity(token["quantity"]) for token in tokens if token["quantity"]]


def is_one_constant(text: str) -> bool:
    """Whether an expression would read the whole text as one quantity."""
    token = _TOKEN.fullmatch(text)
    return bool(token and token["quantity"] and _TOKEN.findall(text) == [token.groups("")])


def parse_condition(text: str, units: Mapping[str, str]) -> Expression:
    """Parse a condition. `units` lists every signal that it may name. Raises ConfigError."""
    expression, is_condition = _Parser(text, units).parse()
    if not is_condition:
        raise ConfigError(f"is a number, not a condition. Compare it with something, as in {text} <= ...")
    if not expression.signals:
        raise ConfigError("names no signal, so its result is known beforehand. Name one, such as wheel.velocity.")
    return expression


def parse_value(text: str, units: Mapping[str, str]) -> Expression:
    """Parse a numeric expression. `units` lists every signal that it may name. Raises ConfigError."""
    expression, is_condition = _Parser(text, units).parse()
    if is_condition:
        raise ConfigError("is a condition, but a number is needed here.")
    return expression


class _Parser:
    """A recursive-descent parser with Python's operator precedence, which emits postfix code."""

    def __init__(self, text: str, units: Mapping[str, str]) -> None:
        if len(text) > MAX_EXPANDED_CHARACTERS or max(map(len, text.split("\n"))) > MAX_CHARACTERS:
            raise ConfigError(f"is longer than {MAX_CHARACTERS} characters. Split it.")
        if _DECIMAL_COMMA.search(text):
            raise ConfigError("seems to have a decimal comma. Use a point, or put a space after each comma.")
        self._text, self._units = text, units
        found = _TOKEN.finditer(text.translate(_TO_ASCII))
        self._tokens = [(str(token.lastgroup), token[str(token.lastgroup)]) for token in found]
        self._code: list[tuple[Op, float]] = []
        self._signals: list[str] = []
        self._nesting = 0

    def parse(self) -> tuple[Expression, bool]:
        term = self._disjunction()
        if self._tokens:
            raise self._unexpected()
        unit = str(term.dimension or "")
        return Expression(self._text, tuple(self._code), tuple(self._signals), unit), term.is_condition

    def _take(self, *accepted: str) -> str | None:
        """Consume and return the next token, if it is one of those accepted."""
        return self._tokens.pop(0)[1] if self._tokens and self._tokens[0][1] in accepted else None

    def _unexpected(self) -> ConfigError:
        if not self._tokens:
            return ConfigError("ends too early. Check its brackets, and quote it if it contains a comma.")
        found = self._tokens[0][1]
        if found == "=" and self._tokens[1:2] in ([("symbol", "<")], [("symbol", ">")]):
            return ConfigError(f"has ={self._tokens[1][1]}. Write {self._tokens[1][1]}= instead.")
        fixes = {"=": " Write == to compare.", "&": " Write `and`.", "|": " Write `or`.", ",": " Use a decimal point."}
        return ConfigError(
            f"has {found!r} where it does not belong.{fixes.get(found, ' Check it against the manual.')}"
        )

    def _nested(self, rule: Callable[[], _Term]) -> _Term:
        self._nesting += 1
        if self._nesting > MAX_NESTING or self._stack_depth() > 3 * MAX_NESTING - 4:
            raise ConfigError(f"nests more than {MAX_NESTING} deep. Split it.")
        term = rule()
        self._nesting -= 1
        return term

    def _stack_depth(self) -> int:
        return sum((op <= Op.SIGNAL) - (op >= Op.ADD) for op, _ in self._code)

    def _logical(self, word: str, op: Op, operand: Callable[[], _Term]) -> _Term:
        left = operand()
        while self._take(word):
            right = operand()
            if not (left.is_condition and right.is_condition):
                raise ConfigError(f"uses `{word}` on a number. Put a comparison on each side of it.")
            self._code.append((op, 0.0))
            left = _Term(left.dimension if left.dimension == right.dimension else None, True)
        return left

    def _disjunction(self) -> _Term:
        return self._logical("or", Op.OR, lambda: self._logical("and", Op.AND, self._negation))

    def _negation(self) -> _Term:
        if not self._take("not"):
            return self._comparison()
        term = self._nested(self._negation)
        if not term.is_condition:
            raise ConfigError("uses `not` on a number. Follow it with a comparison.")
        self._code.append((Op.NOT, 0.0))
        return term

    def _comparison(self) -> _Term:
        left = self._sum()
        middle: list[tuple[Op, float]] = []
        while symbol := self._take(*_COMPARISONS):
            self._code += middle  # a < b < c means a < b and b < c
            start = len(self._code)
            right = self._sum()
            dimension = self._same_dimension(_Term(left.dimension) if middle else left, right, "compares")
            operand = self._code[start:]
            self._code += [(_COMPARISONS[symbol], 0.0), *([(Op.AND, 0.0)] if middle else [])]
            left, middle = _Term(dimension, True), operand
        return left

    def _sum(self) -> _Term:
        left = self._product()
        while symbol := self._take("+", "-"):
            left = _Term(self._same_dimension(left, self._product(), "adds or subtracts"))
            self._code.append((Op.ADD if symbol == "+" else Op.SUBTRACT, 0.0))
        return left

    def _product(self) -> _Term:
        left = self._signed()
        while symbol := self._take("*", "/"):
            first, second = self._dimension(left), self._dimension(self._signed())
            is_efficiency = symbol == "/" and first.is_power and second.is_power
            left = _Term(NO_DIMENSION if is_efficiency else first * second ** (1 if symbol == "*" else -1))
            self._code.append((Op.MULTIPLY if symbol == "*" else Op.DIVIDE, 0.0))
        return left

    def _signed(self) -> _Term:
        if not (sign := self._take("-", "+")):
            return self._atom()
        term = _Term(self._dimension(self._nested(self._signed)))
        self._code += [(Op.NEGATE, 0.0)] if sign == "-" else []
        return term

    def _atom(self) -> _Term:
        if self._take("("):
            return self._close_bracket(self._nested(self._disjunction))
        if not self._tokens or self._tokens[0][0] == "symbol":
            raise self._unexpected()
        kind, word = self._tokens.pop(0)
        if kind != "name":
            quantity = parse_quantity(int(word, 16) if kind == "hex" else word)
            self._code.append((Op.CONSTANT, quantity.value))
            return _Term(quantity.dimension)
        if self._take("("):
            return self._close_bracket(self._nested(lambda: self._call(word)))
        if word in _CONSTANTS:
            self._code.append((Op.CONSTANT, _CONSTANTS[word]))
            return _Term(NO_DIMENSION)
        if word not in self._units:
            if f"{word}[0]" in self._units:
                raise ConfigError(f"names {word}, which is a vector. Name one element, such as {word}[0].")
            raise ConfigError(f"names {word}, which is not a signal. {self._suggest_signal(word)}")
        self._signals += [word] if word not in self._signals else []
        self._code.append((Op.SIGNAL, self._signals.index(word)))
        return _Term(dimension_of(self._units[word]))

    def _suggest_signal(self, word: str) -> str:
        owner, _, field = word.rpartition(".")
        if (synonym := f"{owner}.{_SYNONYMS.get(field)}") in self._units:
            return f"Did you mean {synonym}?"
        return suggest(word, self._units if owner else [*self._units, *_CONSTANTS])

    def _call(self, name: str) -> _Term:
        if name not in _FUNCTIONS:
            raise ConfigError(f"calls {name}(), which is not a function here. {suggest(name, _FUNCTIONS)}")
        op, term = _FUNCTIONS[name], _Term(self._dimension(self._disjunction()))
        if op < Op.ADD:
            self._code.append((op, 0.0))
            return _Term(self._dimension(term) ** 0.5) if op == Op.SQRT else term
        while self._take(","):
            self._same_dimension(term, self._disjunction(), f"takes the {name} of")
            self._code.append((op, 0.0))
        return term

    def _close_bracket(self, term: _Term) -> _Term:
        if not self._take(")"):
            raise self._unexpected()
        return term

    def _dimension(self, term: _Term) -> Dimension:
        """Return the dimension of a term that must be a number."""
        if term.is_condition or term.dimension is None:
            raise ConfigError("calculates with a condition. Join conditions with `and`, `or` and `not`.")
        return term.dimension

    def _same_dimension(self, left: _Term, right: _Term, verb: str) -> Dimension:
        first, second = self._dimension(left), self._dimension(right)
        if not first.converts_to(second):
            if NO_DIMENSION in (first, second) and (number := _COMMA_IN_NUMBER.search(self._text)):
                raise ConfigError(f"seems to have a decimal comma, in {number[0]}. Use a point.")
            sides = " and ".join(str(side) or "a bare number" for side in (first, second))
            raise ConfigError(f"{verb} {sides}. Give both sides the same kind of unit.")
        return first
