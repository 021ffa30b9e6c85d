"""The part of JSON Schema that each provider's structured output accepts."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic.alias_generators import to_camel

from .invent import resolve
from .wire import Rejection

Schema = dict[str, Any]

_COMMON = {"type", "title", "description", "properties", "required", "additionalProperties", "items", "minItems"}
_COMMON |= {"enum", "const", "anyOf", "format", "pattern", "$ref", "$defs", "definitions", "$schema"}
_OPENAI = _COMMON | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "maxItems"}
_ANTHROPIC = _COMMON | {"default", "allOf"}
_OPENAPI = {"type", "format", "title", "description", "nullable", "default", "example", "enum", "anyOf", "pattern"}
_OPENAPI |= {"items", "minItems", "maxItems", "minimum", "maximum", "minLength", "maxLength", "required"}
_OPENAPI |= {"properties", "propertyOrdering", "minProperties", "maxProperties", "additionalProperties"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_LOOKAROUND = r"\(\?<?[=!]"


def check_openai(root: Schema) -> None:
    """The rules of OpenAI's strict mode."""
    _need(root.get("type") == "object" and "anyOf" not in root, "#", "the root must be of type 'object'")
    nodes = list(_walk(root))
    for path, node in nodes:
        _check_subset(root, path, node, _OPENAI, _FORMATS, _LOOKAROUND)
        _need("$ref" not in node or len(node) == 1, path, "$ref cannot have keywords beside it")
        _need(node.get("type") != "array" or "items" in node, path, "an array must have 'items'")
        _need(set(node.get("required", ())) == set(node.get("properties", ())), path, "every property must be required")
        _need(path.count("/properties/") <= 10, path, "more than 10 levels of nesting")
    names = [name for _, node in nodes for name in node.get("properties", ())]
    values = [str(value) for _, node in nodes for value in node.get("enum", ())]
    _need(len(names) <= 5000, "#", "more than 5000 properties")
    _need(len(values) <= 1000, "#", "more than 1000 enum values")
    _need(sum(map(len, names + values)) <= 120_000, "#", "more than 120000 characters of names and values")


def check_anthropic(root: Schema, model: str) -> None:
    optional = unions = 0
    for path, node in _walk(root):
        _check_subset(root, path, node, _ANTHROPIC, _FORMATS | {"uri"}, _LOOKAROUND + r"|\\[1-9bB]")
        _need(node.get("minItems", 0) in (0, 1), path, "'minItems' other than 0 or 1 is not supported")
        _need(not ("anyOf" in node and "type" in node), path, "'type' cannot stand beside 'anyOf'")
        optional += len(set(node.get("properties", ())) - set(node.get("required", ())))
        unions += "anyOf" in node or isinstance(node.get("type"), list)
    _need(not _recurs(root, root, ("#",), set(), only_required=False), "#", "recursive schemas are not supported")
    if not re.match(r"claude-(opus|sonnet)-5-6", model):
        _need(optional <= 24, "#", "more than 24 optional parameters")
        _need(unions <= 16, "#", "more than 16 parameters with union types")


def check_gemini(root: Schema) -> None:
    """Gemini ignores the keywords it does not know."""
    for path, node in _walk(root):
        if "$ref" in node:
            _need(resolve(root, node["$ref"]) is not None, path, "the reference is not defined")
            _need(all(key.startswith("$") for key in node), path, "$ref cannot have keywords beside it")
    _need(not _recurs(root, root, ("#",), set(), only_required=True), "#", "a cycle runs through required properties")


def check_openapi(root: Schema) -> None:
    """Gemini's older form of a schema is a message with fixed fields, so it takes no other keyword."""
    for path, node in _walk(root):
        for keyword in node:
            _need((to_camel(keyword) if "_" in keyword else keyword) in _OPENAPI, path, f"'{keyword}' is not a field")
        _need(isinstance(node.get("type", ""), str), path, "'type' must be a single name")
        _need(all(isinstance(value, str) for value in node.get("enum", ())), path, "an enum holds only strings")


def _check_subset(root: Schema, path: str, node: Schema, keywords: set[str], formats: set[str], regex: str) -> None:
    for keyword in node:
        _need(keyword in keywords, path, f"'{keyword}' is not permitted")
    _need(bool(node.keys() & {"type", "anyOf", "allOf", "$ref", "enum", "const"}), path, "a 'type' is required")
    _need("format" not in node or node["format"] in formats, path, f"'{node.get('format')}' is not a valid format")
    _need(not re.search(regex, node.get("pattern", "")), path, "the pattern uses an unsupported feature")
    _need("$ref" not in node or resolve(root, node["$ref"]) is not None, path, "the reference is not defined")
    if node.get("type") == "object" or "properties" in node:
        _need(node.get("additionalProperties") is False, path, "'additionalProperties' must be false")


def _children(node: Schema) -> Iterator[tuple[str, Any]]:
    for keyword in ("properties", "$defs", "definitions"):
        yield from ((f"{keyword}/{name}", child) for name, child in node.get(keyword, {}).items())
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
        yield from ((f"{keyword}/{index}", child) for index, child in enumerate(node.get(keyword, ())))
    yield from ((keyword, node.get(keyword)) for keyword in ("items", "additionalProperties"))


def _walk(node: Any, path: str = "#") -> Iterator[tuple[str, Schema]]:
    if isinstance(node, dict):
        yield path, node
        for step, child in _children(node):
            yield from _walk(child, f"{path}/{step}")


def _recurs(root: Schema, node: Any, trail: tuple[str, ...], cleared: set[str], *, only_required: bool) -> bool:
    """Whether a chain of references from `node` comes back to one in `trail`. Those in `cleared` do not."""
    if not isinstance(node, dict):
        return False
    if (ref := node.get("$ref")) and ref not in cleared:
        if ref in trail or _recurs(root, resolve(root, ref), (*trail, ref), cleared, only_required=only_required):
            return True
        cleared.add(ref)
    for step, child in _children(node):
        keyword, _, name = step.partition("/")
        optional = keyword == "properties" and name not in node.get("required", ())
        skipped = keyword in ("$defs", "definitions") or (only_required and optional)
        if not skipped and _recurs(root, child, trail, cleared, only_required=only_required):
            return True
    return False


def _need(holds: bool, path: str, otherwise: str) -> None:
    if not holds:
        raise Rejection(400, f"Invalid schema: at {path}, {otherwise}.", "invalid_json_schema")
