"""The templates of task files: Jinja, in its sandbox, where a missing field is an error and never an empty string."""

import datetime
import functools
import numbers
import re
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from typing import Any

import jinja2
import jinja2.meta
import jinja2.nodes
import jinja2.sandbox

from scaling.errors import InputError
from scaling.io.numbers import fold

MAX_STEPS = 100_000


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def as_text(value: Any) -> str:
    if not isinstance(value, str | numbers.Number | datetime.date | datetime.time) or value != value:
        str(value)  # an undefined value raises its own error here
        raise ValueError(f"expected text, not {value!r:.60}")
    # A spreadsheet or a data frame may have turned 7 into 7.0.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Limits loop iterations, calls and the size of products, so that rendering a template always ends quickly."""

    intercepted_binops = frozenset(["*", "**"])
    work = threading.local()

    def spend(self, steps: float = 1) -> None:
        self.work.steps += steps
        if self.work.steps > MAX_STEPS:
            raise ValueError(f"it takes more than the limit of {MAX_STEPS:,} steps for one row")

    def counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.spend()
            yield item

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        self.spend()
        result = super().call(context, function, *arguments, **named)
        self.spend(len(result) / 100 if isinstance(result, Sized) else 0)
        return result

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            self.spend(abs(right) * (left.bit_length() if isinstance(left, int) else 0))
        elif isinstance(left, int) and isinstance(right, int):
            self.spend((left.bit_length() + right.bit_length()) / 100)
        else:
            self.spend(sum(max(0, len(a) * b) / 100 for a, b in ((left, right), (right, left)) if isinstance(a, Sized)))
        return super().call_binop(context, operator, left, right)

    def parse_counting(self, source: str) -> jinja2.nodes.Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(jinja2.nodes.For)):
            loop.iter = jinja2.nodes.Filter(loop.iter, "_counted", [], [], None, None, lineno=loop.lineno)
        return tree.set_environment(self)  # type: ignore[return-value]


_JINJA = _Sandbox(undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=as_text, optimized=False)
_JINJA.filters["_counted"] = _JINJA.counted
_ONE_EXPRESSION = re.compile(r"\{\{(?!-)((?:(?!\}\}).)*)\}\}", re.DOTALL)


@functools.cache
def field_name(name: str) -> str:
    """`Review Text` and `review_text` name one field."""
    return re.sub(r"\W+", "_", fold(name))


class Template:
    def __init__(self, source: str) -> None:
        self.source, _JINJA.work.steps = source, 0
        try:
            variables = jinja2.meta.find_undeclared_variables(_JINJA.parse(source))
            expression = _ONE_EXPRESSION.fullmatch(source)
            # A lone expression keeps its value, which may be a list.
            self._run = (
                _JINJA.compile_expression(expression[1], False)
                if expression
                else _JINJA.from_string(_JINJA.parse_counting(source)).render
            )
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            raise ValueError(f"the template {source!r:.60} is malformed: {error}") from None
        self._variables = {variable: field_name(variable) for variable in variables}
        self.fields = set(self._variables.values())
        self._only_field = self._variables.get(expression[1].strip()) if expression else None
        if not variables and (single := re.search(r"(?<!\{)\{[^\W\d]\w*\}", source)):
            raise ValueError(f"a field needs two pairs of braces: write {{{single[0]}}}")

    @staticmethod
    @functools.cache
    def of(source: str) -> Template:
        return Template(source)

    def texts(self, row: Mapping[str, Any], where: str) -> list[str]:
        """Renders the template to one text or, if it evaluates to a list, to a text for each element."""
        if "{" not in self.source:
            return [self.source]
        if self._only_field and isinstance(value := row.get(self._only_field), str):  # the commonest case by far
            return [value]
        try:
            _JINJA.work.steps = 0
            value = self._run({variable: row[field] for variable, field in self._variables.items() if field in row})
            return [as_text(part) for part in (value if isinstance(value, list | tuple | Generator) else [value])]
        except Exception as error:  # an expression can raise anything
            missing = sorted(self.fields - set(row))
            if isinstance(error, jinja2.UndefinedError) and missing:
                named = (field for variable, field in self._variables.items() if repr(variable) in str(error))
                field, present = next(named, missing[0]), ", ".join(row)
                raise InputError(f"{where}: the field {field!r} is missing or empty; the row has {present}") from None
            raise InputError(f"{where}: cannot fill in {self.source!r:.80}: {str(error) or repr(error)}") from None

    def text(self, row: Mapping[str, Any], where: str) -> str:
        if len(texts := self.texts(row, where)) != 1:
            raise InputError(f"{where}: {self.source!r:.80} must give one text, not a list of {len(texts)}")
        return texts[0]
