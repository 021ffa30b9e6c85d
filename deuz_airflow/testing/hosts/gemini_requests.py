"""Reads and checks the bodies of Gemini's generateContent, whose field names may be in camelCase or snake_case."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
from pydantic.alias_generators import to_camel

from .. import model_rules, schema_rules
from ..records import ModelRequest, Settings
from ..wire import Rejection, decode_fields

_REQUEST = "model contents systemInstruction generationConfig safetySettings cachedContent tools toolConfig serviceTier"
_CONFIG = """maxOutputTokens temperature topP topK stopSequences candidateCount seed presencePenalty frequencyPenalty
    responseMimeType responseSchema responseJsonSchema responseModalities responseLogprobs logprobs mediaResolution
    thinkingConfig"""
_ANY_OBJECT: dict[str, Any] = {"properties": {"answer": {}}}
_decode_contents = msgspec.json.Decoder(list[dict[str, Any]]).decode


def fields_of(value: Any, known: str) -> dict[str, Any]:
    """An object's fields under their camelCase names, which must be among the `known` ones."""
    if not isinstance(value, dict):
        raise Rejection(400, f"Invalid JSON payload received. Expected an object with some of: {known}.")
    return {_name(name, known): item for name, item in value.items()}


@lru_cache(maxsize=256)
def _name(name: str, known: str) -> str:
    camel = to_camel(name) if "_" in name else name
    if camel not in known.split():
        raise Rejection(400, f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')
    return camel


def read(model: str, body: bytes, *, labelled: bool = False) -> ModelRequest:
    """A malformed body raises, which fails a whole batch. What only the model would refuse fails just its row."""
    fields = fields_of(decode_fields(body), f"{_REQUEST} labels" if labelled else _REQUEST)
    fields.pop("labels", None)
    contents = _decode_contents(fields.pop("contents", b"[]"))
    system = fields.pop("systemInstruction", None)
    settings, rejection = _settings(model, msgspec.json.encode(fields))
    request = ModelRequest(settings, body, rejection=rejection)
    request.prompt = text_of(request, contents)
    if system is not None:
        request.instructions = text_of(request, [msgspec.json.decode(system)])
    if not (request.prompt or request.attachments):
        request.rejection = Rejection(400, "GenerateContentRequest.contents: contents is not specified.")
    return request


def read_direct(model: str, body: bytes, *, labelled: bool = False) -> ModelRequest:
    request = read(model, body, labelled=labelled)
    if request.rejection:
        # A copy, because the original may be cached and would keep each call's traceback.
        raise Rejection(request.rejection.status, request.rejection.message)
    return request


def ignore_response_schema(request: ModelRequest) -> None:
    """The answer is still JSON, but the model knows only of a schema that it can read in its instructions."""
    if request.schema is not None and request.settings.tool is None:
        request.settings = msgspec.structs.replace(request.settings, schema=_schema_in(request.instructions or ""))


@lru_cache(maxsize=256)
def _schema_in(text: str) -> dict[str, Any]:
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            found: dict[str, Any] = json.JSONDecoder().raw_decode(text, brace.start())[0]
            if "type" in found:
                return found
    return _ANY_OBJECT


def text_of(request: ModelRequest, contents: list[Any]) -> str:
    texts = []
    for content in contents:
        fields = fields_of(content, "role parts")
        if fields.get("role", "user") not in ("user", "model", "system"):
            request.rejection = Rejection(400, "Please use a valid role: user, model.")
        for given in fields.get("parts", ()):
            part = fields_of(given, "text inlineData fileData thought thoughtSignature mediaResolution")
            if "text" in part:
                texts.append(msgspec.convert(part["text"], str))
            else:
                fields_of(part.get("inlineData", part.get("fileData")), "mimeType data fileUri displayName")
                request.attachments += 1
    return "\n".join(texts)


@lru_cache(maxsize=256)
def _settings(model: str, shared: bytes) -> tuple[Settings, Rejection | None]:
    fields = msgspec.json.decode(shared)
    config = fields_of(fields.get("generationConfig", {}), _CONFIG)
    thinking = fields_of(config.get("thinkingConfig", {}), "thinkingLevel thinkingBudget includeThoughts")
    family = model_rules.family_of(model)
    max_tokens = msgspec.convert(config.get("maxOutputTokens"), int | None)
    model_rules.check_max_output_tokens(family, max_tokens)

    as_json = config.get("responseMimeType") == "application/json"
    schema = config.get("responseJsonSchema", config.get("responseSchema"))
    tool = _forced_tool(fields)
    try:
        model_rules.check_effort(family, thinking.get("thinkingLevel"))
        if {"thinkingLevel", "thinkingBudget"} <= thinking.keys():
            raise Rejection(400, "Only one of thinking budget and thinking level can be set.")
        if thinking.get("thinkingBudget") == 0 and "-pro" in model:
            raise Rejection(400, "Budget 0 is invalid. This model only works in thinking mode.")
        if {"responseSchema", "responseJsonSchema"} <= config.keys() or (schema is not None and not as_json):
            raise Rejection(400, "A response schema is given once, with the MIME type application/json.")
        if tool:
            schema = tool.get("parametersJsonSchema", tool.get("parameters", {}))
        elif as_json and schema is None:
            schema = _ANY_OBJECT
        schema_rules.check_openapi(tool.get("parameters", config.get("responseSchema", {})))
        schema_rules.check_gemini(schema or {})
    except Rejection as rejection:
        return Settings("generateContent", model), rejection.with_traceback(None)
    return Settings("generateContent", model, max_tokens, schema, tool.get("name"), "free"), None


def _forced_tool(fields: dict[str, Any]) -> dict[str, Any]:
    config = fields_of(fields.get("toolConfig", {}), "functionCallingConfig")
    calling = fields_of(config.get("functionCallingConfig", {}), "mode allowedFunctionNames")
    if calling.get("mode") != "ANY" or not fields.get("tools"):
        return {}
    declared = fields_of(fields["tools"][0], "functionDeclarations").get("functionDeclarations") or [None]
    return fields_of(declared[0], "name description parameters parametersJsonSchema")
