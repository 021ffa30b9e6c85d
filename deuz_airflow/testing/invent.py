"""Default answers: the same for the same prompt, varied between prompts, and valid for the request's schema."""

import json
import math
import random
import re
import uuid
import zlib
from datetime import date, timedelta
from functools import lru_cache
from typing import Any

import msgspec
from rstr.xeger import Xeger

from .records import ModelRequest

_WORDS = "amber brisk calm delta ember fern grove harbor iris jade kelp lunar maple north olive pine".split()  # noqa: SIM905
_DEEPEST_OPTIONAL = 4
"""Below this depth only what is required is filled in, which ends a recursive schema."""
_STATED_RULE = re.compile(
    r"\b(minimum|maximum|exclusiveM(?:in|ax)imum|multipleOf|(?:min|max)(?:Length|Items)|pattern|format): "
    r'(-?(?:0|[1-9]\d*)(?:\.\d+)?(?:e[-+]?\d+)?|"(?:[^"\\]|\\["\\/bfnrt])*")'
)


def invent(request: ModelRequest, seed: int) -> str:
    writer = _Writer(request.prompt, request.schema or {}, seed)
    if request.schema is None:
        return f"Simulated answer {writer.state:08x}: {writer.words(3 + writer.roll(8))}."
    return msgspec.json.encode(writer.value(request.schema, 0)).decode()


def resolve(root: dict[str, Any], ref: str) -> Any:
    """The target of a local `$ref`, or None."""
    target: Any = root
    for step in ref.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target if ref.startswith("#") else None


@lru_cache(maxsize=1024)
def _stated_rules(description: str) -> dict[str, Any]:
    """The constraints written in a description because the provider does not take them. A real model obeys them."""
    rules = {name: json.loads(rule, strict=False) for name, rule in _STATED_RULE.findall(description)}
    return {name: rule for name, rule in rules.items() if isinstance(rule, str) == (name in ("pattern", "format"))}


class _Writer:
    def __init__(self, prompt: str, root: dict[str, Any], seed: int) -> None:
        self.prompt = prompt
        self.root = root
        self.state = zlib.crc32(prompt.encode(), seed)

    def roll(self, sides: int) -> int:
        # Seeding a random.Random for each row would cost more than the rest of the answer.
        self.state = (self.state * 6364136223846793005 + 1442695040888963407) % 2**64
        return (self.state >> 24) % sides

    def words(self, count: int) -> str:
        return " ".join([_WORDS[self.roll(len(_WORDS))] for _ in range(count)])

    def value(self, schema: Any, depth: int) -> Any:
        if not isinstance(schema, dict):
            return self.words(1)
        if "description" in schema:
            schema = _stated_rules(schema["description"]) | schema
        if "$ref" in schema:
            return self.value(resolve(self.root, schema["$ref"]), depth)
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return _as_typed(self.choice(schema["enum"]), schema.get("type"))
        if "allOf" in schema:
            return self.value({key: item for part in schema["allOf"] for key, item in part.items()}, depth)
        branches = schema.get("anyOf") or schema.get("oneOf")
        if isinstance(schema.get("type"), list):
            branches = [schema | {"type": kind} for kind in schema["type"]]
        if not branches:
            return self.typed(schema, depth)
        return self.value(_stated_rules(schema.get("description", "")) | self.branch(branches, depth), depth)

    def typed(self, schema: dict[str, Any], depth: int) -> Any:
        match schema.get("type", "object" if "properties" in schema else "string").lower():
            case "object":
                return self.mapping(schema, depth)
            case "array":
                return self.array(schema, depth)
            case "integer":
                return int(self.number(schema, schema.get("multipleOf", 1), (1, 5)))
            case "number":
                return self.number(schema, schema.get("multipleOf"), (0.5, 1))
            case "boolean":
                return bool(self.roll(2))
            case "null":
                return None
        return self.string(schema)

    def branch(self, branches: list[Any], depth: int) -> Any:
        if depth >= _DEEPEST_OPTIONAL:
            return min(branches, key=lambda branch: ("$ref" in branch, "properties" in branch))
        filled = [branch for branch in branches if branch.get("type") not in ("null", "NULL")] or branches
        return filled[self.roll(len(filled))]

    def choice(self, values: list[Any]) -> Any:
        """Prefers what the end of the prompt mentions, since that is where a row's own text usually is."""
        for line in reversed(self.prompt.rstrip().lower().rsplit("\n", 3)[-3:]):
            named = [value for value in values if isinstance(value, str) and _mentions(line, value)]
            if named:
                return named[self.roll(len(named))]
        return values[self.roll(len(values))]

    def mapping(self, schema: dict[str, Any], depth: int) -> dict[str, Any]:
        properties = schema.get("properties", {})
        if ordering := schema.get("propertyOrdering"):
            properties = {name: properties[name] for name in ordering if name in properties} | properties
        if not properties and depth < _DEEPEST_OPTIONAL and (values := schema.get("additionalProperties")):
            return {self.words(1): self.value(values, depth + 1)}
        return {
            name: self.value(field, depth + 1)
            for name, field in properties.items()
            if depth < _DEEPEST_OPTIONAL or name in schema.get("required", ())
        }

    def array(self, schema: dict[str, Any], depth: int) -> list[Any]:
        if "prefixItems" in schema:
            return [self.value(item, depth + 1) for item in schema["prefixItems"]]
        least = schema.get("minItems", 0)
        count = min(max(least, 1 + self.roll(3) if depth < _DEEPEST_OPTIONAL else 0), schema.get("maxItems", math.inf))
        items: list[Any] = []
        for spare in range(count * 8, 0, -1):
            item = self.value(schema.get("items"), depth + 1)
            # Repeats are avoided even without uniqueItems, which most providers are never told about.
            if item not in items or spare <= least - len(items):
                items.append(item)
            if len(items) == count:
                break
        return items

    def number(self, schema: dict[str, Any], step: float | None, usual: tuple[float, float]) -> float:
        low = schema.get("minimum", schema.get("exclusiveMinimum"))
        high = schema.get("maximum", schema.get("exclusiveMaximum"))
        span = max(usual[1] - usual[0], 4 * (step or 0))
        if low is None:
            low = usual[0] if high is None else min(usual[0], high - span)
        if high is None:
            high = low + span
        step = step or min(0.01, (high - low) / 4) or 1
        first = math.floor(low / step) + 1 if "exclusiveMinimum" in schema else math.ceil(low / step)
        last = math.ceil(high / step) - 1 if "exclusiveMaximum" in schema else math.floor(high / step)
        return float(low) if last < first else round((first + self.roll(last - first + 1)) * step, 12)

    def string(self, schema: dict[str, Any]) -> str:
        if "format" in schema and (formatted := self.formatted(schema["format"])):
            return formatted
        if "pattern" in schema:
            return Xeger(random.Random(self.roll(2**32))).xeger(schema["pattern"])
        text = self.words(2 + self.roll(5))
        return text.ljust(schema.get("minLength", 0), ".")[: schema.get("maxLength")]

    def formatted(self, name: str) -> str | None:
        number, word = self.roll(250), self.words(1)
        day, time = date(2026, 1, 1) + timedelta(number), f"{number % 24:02}:{number % 60:02}:00Z"
        return {
            "date": f"{day}",
            "time": time,
            "date-time": f"{day}T{time}",
            "duration": f"PT{number}M",
            "email": f"{word}@example.com",
            "hostname": f"{word}.example.com",
            "uri": f"https://example.com/{word}",
            "ipv4": f"192.0.2.{number}",
            "ipv6": f"2001:db8::{number:x}",
            "uuid": str(uuid.UUID(int=self.state**2, version=4)),
        }.get(name)


def _as_typed(value: Any, kind: Any) -> Any:
    """The OpenAPI form writes the values of every enum as strings."""
    return json.loads(value) if kind in ("INTEGER", "NUMBER", "BOOLEAN") else value


def _mentions(line: str, value: str) -> bool:
    word = value.lower().replace("_", " ")
    return word in line and re.search(rf"\b{re.escape(word)}\b", line) is not None
