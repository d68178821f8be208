"""How every settings file is read: YAML in, a frozen and checked object out, or an error that names the key."""

import difflib
import hashlib
import json
from typing import Annotated, Any, ClassVar

import pydantic
import yaml

from scaling.errors import InputError
from scaling.io import storage
from scaling.io.numbers import parse_number

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 20
_PART_KEYS = ("block", "attention", "mlp", "optimizer", "loss_terms")  # where `NAME` is short for `{name: NAME}`


def _number(value: Any) -> Any:
    return parse_number(value) if isinstance(value, str) else value


def _whole(value: Any) -> Any:
    number = _number(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


Whole = Annotated[int, pydantic.BeforeValidator(_whole), pydantic.Field(ge=0, lt=2**63)]
Count = Annotated[Whole, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.BeforeValidator(_number), pydantic.Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[NonNegative, pydantic.Field(gt=0)]
Fraction = Annotated[NonNegative, pydantic.Field(le=1)]
# As in Annotated[Literal["a", "b"], AnyCase] and Annotated[tuple[Count, ...], OneOrMany].
AnyCase = pydantic.BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
OneOrMany = pydantic.BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        """Subclasses let one plain value stand for a whole mapping."""
        return value

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value if isinstance(value, cls) else cls._from_shorthand(value)
        for key in value:
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key), cls.model_fields, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"the keys here are {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key {key!r}; {hint}")
        return value

    def digest(self) -> str:
        """Leaves defaults out, so a setting added later changes no digest while it keeps the old behaviour."""
        return digest_of(self.model_dump(mode="json", exclude_defaults=True))


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def validate[S: pydantic.BaseModel](kind: type[S], value: Any, origin: str) -> S:
    try:
        return kind.model_validate(value)
    except pydantic.ValidationError as error:
        problems = []
        for problem in error.errors()[:5]:
            given = f" (got {problem['input']!r:.60})" if problem["type"] not in ("value_error", "missing") else ""
            where = ".".join(map(str, problem["loc"]))
            problems.append(f"{where}{': ' if where else ''}{problem['msg'].removeprefix('Value error, ')}{given}")
        raise InputError(f"{origin}: {'; '.join(problems)}") from None


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for their field to read: YAML's own guesses turn `no` into False and 010 into 8."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _tidy(root: yaml.Node) -> None:
    """Lowers the case of keys, and refuses repeated ones and documents that aliases blow up."""
    stack = [(root, 0)]
    for _ in range(MAX_VALUES):
        if not stack:
            return
        node, depth = stack.pop()
        if depth > MAX_DEPTH:
            raise yaml.YAMLError(f"nested more than {MAX_DEPTH} deep")
        if isinstance(node, yaml.SequenceNode):
            stack += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, item in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1}: a key must be plain text")
                key.value = key.value.lower()
                if key.value in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1}: the key {key.value!r} is given twice")
                seen.add(key.value)
                stack.append((item, depth + 1))
    raise yaml.YAMLError(f"holds more than {MAX_VALUES:,} values")


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        loader = _Loader(text)
        loader.name = origin
        root = loader.get_single_node()
        if root is None:
            return None
        _tidy(root)
        return loader.construct_document(root)
    except RecursionError:
        raise InputError(f"{origin}: nested more than {MAX_DEPTH} deep") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin}: {error}") from None


def read_yaml(path: str) -> dict[str, Any]:
    with storage.open_file(path) as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes, which is too large for a settings file")
    document = parse_yaml(text, path)
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold lines of the form `key: value`")
    return document


def with_value(document: Any, key: str, value: Any, is_part: bool = False) -> Any:
    """A copy with one dotted key replaced, as in `data.sources.0.weight`. A list's only item needs no number."""
    head, _, rest = key.partition(".")
    if isinstance(document, list):
        if len(document) == 1 and not head.isdecimal():
            head, rest = "0", key
        if not (head.isdecimal() and int(head) < len(document)):
            raise InputError(f"cannot set {key!r} in a list of {len(document)}: count its items from 0")
        items = list(document)
        items[int(head)] = with_value(items[int(head)], rest, value, is_part) if rest else value
        return items
    if is_part and isinstance(document, str):
        document = {"name": document}
    if document is not None and not isinstance(document, dict):
        raise InputError(f"cannot set {key!r} inside the plain value {document!r}")
    mapping = dict(document or {})
    mapping[head] = with_value(mapping.get(head), rest, value, head in _PART_KEYS) if rest else value
    return mapping
