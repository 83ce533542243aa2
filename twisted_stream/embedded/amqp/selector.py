"""JMS message selectors, without arithmetic. `None` is SQL's "unknown" throughout."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from twisted_stream.embedded.amqp.sections import is_selectable

_Expression = Callable[[Mapping[str, object]], object]

_MAX_NESTING = 50
_TOKEN = re.compile(
    r"""(?P<string>'(?:[^']|'')*+')
      | (?P<quoted>"[^"]+")
      | (?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
      | (?P<name>(?:[^\W\d]|\$)[\w$]*)
      | (?P<sign><>|<=|>=|\S)""",
    re.VERBOSE,
)
_KEYWORDS = {"AND", "BETWEEN", "ESCAPE", "FALSE", "IN", "IS", "LIKE", "NOT", "NULL", "OR", "TRUE"}
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class SelectorError(ValueError):
    """The text is not a selector that this broker understands."""


class Selector:
    """A JMS selector, parsed once."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._condition = _Parser(text).parse()

    def matches(self, properties: Mapping[str, object]) -> bool:
        return self._condition(properties) is True


def _tokens(text: str) -> Iterator[tuple[str, str, int]]:
    """Yield kind, text and offset. A keyword or a sign is its own kind."""
    for match in _TOKEN.finditer(text):
        kind, word = str(match.lastgroup), match.group()
        if kind == "sign" or word.upper() in _KEYWORDS:
            kind = word.upper()
        yield kind, word, match.start()
    yield "end", "", len(text)


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = list(_tokens(text))[::-1]

    def parse(self) -> _Expression:
        condition = self._disjunction(0)
        self._expect("end", "AND, OR or the end")
        return condition

    def _take(self, kind: str) -> str | None:
        return self._tokens.pop()[1] if self._tokens[-1][0] == kind else None

    def _expect(self, kind: str, description: str | None = None) -> str:
        word = self._take(kind)
        if word is None:
            raise self._error(f"expected {description or kind}")
        return word

    def _error(self, problem: str) -> SelectorError:
        return SelectorError(f"{problem} at character {self._tokens[-1][2] + 1} of the selector")

    def _disjunction(self, depth: int) -> _Expression:
        terms = [self._conjunction(depth)]
        while self._take("OR"):
            terms.append(self._conjunction(depth))
        return _joined(terms, decisive=True)

    def _conjunction(self, depth: int) -> _Expression:
        terms = [self._term(depth)]
        while self._take("AND"):
            terms.append(self._term(depth))
        return _joined(terms, decisive=False)

    def _term(self, depth: int) -> _Expression:
        if depth > _MAX_NESTING:
            raise self._error(f"more than {_MAX_NESTING} levels of nesting")
        if self._take("NOT"):
            return _negated(self._term(depth + 1))
        left = self._operand(depth)
        for sign in _COMPARISONS:
            if self._take(sign):
                return _compared(left, sign, self._operand(depth))
        null_test, negate = self._take("IS"), self._take("NOT")
        if null_test:
            self._expect("NULL")
            return lambda properties: (left(properties) is None) != bool(negate)
        test = self._membership(left, depth)
        if not negate:
            return test or left
        if test is None:
            raise self._error("expected BETWEEN, IN or LIKE")
        return _negated(test)

    def _membership(self, left: _Expression, depth: int) -> _Expression | None:
        if self._take("BETWEEN"):
            low = _compared(left, ">=", self._operand(depth))
            self._expect("AND")
            return _joined([low, _compared(left, "<=", self._operand(depth))], decisive=False)
        if self._take("IN"):
            self._expect("(")
            choices = [self._operand(depth)]
            while self._take(","):
                choices.append(self._operand(depth))
            self._expect(")")
            return _joined([_compared(left, "=", choice) for choice in choices], decisive=True)
        if self._take("LIKE"):
            pattern = self._string()
            escape = self._string() if self._take("ESCAPE") else None
            if escape is not None and len(escape) != 1:
                raise self._error("ESCAPE takes one character")
            return _like(left, pattern, escape)
        return None

    def _operand(self, depth: int) -> _Expression:
        if self._take("("):
            inner = self._disjunction(depth + 1)
            self._expect(")")
            return inner
        if word := self._take("name") or self._take("quoted"):
            name = word.strip('"')
            if not is_selectable(name):
                raise self._error(f"the embedded broker does not model {name}")
            return lambda properties: properties.get(name)
        value = self._literal()
        return lambda properties: value

    def _literal(self) -> object:
        if word := self._take("TRUE") or self._take("FALSE"):
            return word.upper() == "TRUE"
        if word := self._take("number"):
            # AMQP's widest integer has 20 digits.
            return int(word) if re.fullmatch(r"[-+]?\d{1,20}", word) else float(word)
        return self._string("a name or a value")

    def _string(self, description: str = "a quoted string") -> str:
        return self._expect("string", description)[1:-1].replace("''", "'")


def _joined(terms: list[_Expression], *, decisive: bool) -> _Expression:
    """OR, which one true term decides, or AND, which one false term does."""

    def evaluate(properties: Mapping[str, object]) -> bool | None:
        values = [term(properties) for term in terms]
        if any(value is decisive for value in values):
            return decisive
        return not decisive if all(isinstance(value, bool) for value in values) else None

    return evaluate if len(terms) > 1 else terms[0]


def _negated(term: _Expression) -> _Expression:
    return lambda properties: not value if isinstance(value := term(properties), bool) else None


def _kind(value: object) -> str | None:
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int | float):
        return "number"
    return "string" if isinstance(value, str) else None


def _compared(left: _Expression, sign: str, right: _Expression) -> _Expression:
    kinds = ("number", "string", "boolean") if sign in ("=", "<>") else ("number",)

    def evaluate(properties: Mapping[str, object]) -> bool | None:
        a, b = left(properties), right(properties)
        if a is None or b is None:
            return None
        return _kind(a) == _kind(b) and _kind(a) in kinds and _COMPARISONS[sign](a, b)

    return evaluate


def _like(left: _Expression, pattern: str, escape: str | None) -> _Expression:
    runs: list[list[str]] = [[]]
    characters = iter(pattern)
    for character in characters:
        if character == escape:
            runs[-1].append(re.escape(next(characters, character)))
        elif character == "%":
            runs.append([])
        else:
            runs[-1].append("." if character == "_" else re.escape(character))
    first, *rest = ("".join(run) for run in runs)
    # Atomic groups pin each run at its first fit, so that many % signs cannot backtrack.
    middle = "".join(f"(?>.*?{run})" for run in rest[:-1])
    regex = re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.DOTALL)

    def evaluate(properties: Mapping[str, object]) -> bool | None:
        value = left(properties)
        return None if value is None else isinstance(value, str) and bool(regex.fullmatch(value))

    return evaluate
