"""Vertex AI loads a Gemini batch as BigQuery columns, so a schema that a direct call takes can fail a whole job.

Keys must be plain names that differ by more than case, no object may be empty or lie too deep, and the branches of an
`anyOf` gain each other's keys. Keys lose their order too.
"""

import re

from deuz_airflow.core.providers.base import Json

_MOST_LEVELS = 15
_LEVELS_ABOVE = 4
"""From the line down to a tool's parameters, which lie deepest."""
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_COPIED = ("description", "format", "enum", "minimum", "maximum", "minItems", "maxItems")


class _UnfitError(Exception):
    pass


def as_columns(schema: Json) -> Json | None:
    """A schema of Gemini's dialect in the OpenAPI form, which needs no `anyOf` for a null. None if it has none."""
    try:
        return _write(schema, _LEVELS_ABOVE)
    except _UnfitError:
        return None


def _write(node: Json, level: int) -> Json:
    if node.get("anyOf", [])[1:] == [{"type": "null"}]:
        return _write(node["anyOf"][0], level) | _copied(node) | {"nullable": True}
    kind = node.get("type")
    if level >= _MOST_LEVELS or kind in (None, "null") or ("enum" in node and kind != "string"):
        raise _UnfitError
    written = {"type": str(kind).upper()} | _copied(node)
    if kind == "array":
        return written | {"items": _write(node.get("items", {}), level + 1)}
    if kind != "object":
        return written
    fields = node.get("properties", {})
    if not fields or not all(map(_NAME.fullmatch, fields)) or len(set(map(str.lower, fields))) < len(fields):
        raise _UnfitError
    written["properties"] = {name: _write(child, level + 2) for name, child in fields.items()}
    return written | {"propertyOrdering": list(fields)} | ({"required": node["required"]} if node["required"] else {})


def _copied(node: Json) -> Json:
    return {key: node[key] for key in _COPIED if key in node}
