"""Reply bodies and result lines in OpenAI's format, with all the fields that real ones carry."""

from typing import Any

from ..records import ModelRequest, Result
from ..wire import Rejection, quoted
from . import openai_embeddings

_REFUSAL = "I'm sorry, I can't help with that."
_CUT_SHORT = {"truncated": "max_output_tokens", "filtered": "content_filter"}
_FINISH_REASONS = {"truncated": "length", "filtered": "content_filter"}
_UNFINISHED = {
    "expired": "This request could not be executed before the completion window expired.",
    "cancelled": "This request was not executed because the batch was cancelled.",
}
_RESPONSE_DEFAULTS = {
    "object": "response",
    "background": False,
    "billing": {"payer": "developer"},
    "error": None,
    "max_tool_calls": None,
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "prompt_cache_retention": None,
    "reasoning": {"effort": None, "summary": None},
    "safety_identifier": None,
    "service_tier": "default",
    "store": False,
    "temperature": 1.0,
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": 1.0,
    "truncation": "disabled",
    "user": None,
    "metadata": {},
}


def error_body(error: Rejection) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    code = error.code or {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(error.status)
    if error.status == 429:
        kind = "requests" if code == "rate_limit_exceeded" else "insufficient_quota"
    return {"error": {"message": error.message, "type": kind, "param": None, "code": code}}


def line(request: ModelRequest, result: Result, custom_id: str | None) -> dict[str, Any]:
    response = error = None
    if result.outcome in _UNFINISHED:
        error = {"code": f"batch_{result.outcome}", "message": _UNFINISHED[result.outcome]}
    elif result.error:
        body = error_body(result.error) if result.error.status else {}
        response = {"status_code": result.error.status, "request_id": result.id, "body": body}
    else:
        response = {"status_code": 200, "request_id": result.id, "body": reply(request, result)}
    return {"id": f"batch_req_{result.id}", "custom_id": custom_id, "response": response, "error": error}


def reply(request: ModelRequest, result: Result) -> dict[str, Any]:
    if request.settings.api == "embeddings":
        return openai_embeddings.reply(request.settings, [result])
    body = _response(request, result) if request.settings.api == "responses" else _completion(request, result)
    if not result.answer.report_usage:
        del body["usage"]
    elif result.answer.reasoning_apart:
        body["usage"]["completion_tokens" if "choices" in body else "output_tokens"] -= result.tokens.reasoning
    if not result.answer.readable:
        body["choices" if "choices" in body else "output"] = {"said": quoted(result.text)}
    return body


def _chunks(text: str) -> list[dict[str, Any]]:
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Let me think."}]}
    half = len(text) // 2
    return [thinking, *({"type": "text", "text": quoted(piece)} for piece in (text[:half], text[half:]))]


def _response(request: ModelRequest, result: Result) -> dict[str, Any]:
    tokens, settings = result.tokens, request.settings
    reason = _CUT_SHORT.get(result.outcome)
    status = "incomplete" if reason else "completed"
    output: list[dict[str, Any]] = []
    if tokens.reasoning:
        output.append({"id": f"rs_{result.id}", "type": "reasoning", "summary": []})
    message = {"id": f"msg_{result.id}", "type": "message", "status": status, "role": "assistant"}
    if result.outcome == "refused":
        output.append(message | {"content": [{"type": "refusal", "refusal": quoted(result.text or _REFUSAL)}]})
    elif settings.tool:
        call = {"call_id": f"call_{result.id}", "name": settings.tool, "arguments": quoted(result.text)}
        output.append({"id": f"fc_{result.id}", "type": "function_call", "status": status, **call})
    else:
        for text in filter(None, (result.answer.draft, result.text)):
            part = {"type": "output_text", "annotations": [], "logprobs": [], "text": quoted(text)}
            output.append(message | {"content": [part]})
    details: dict[str, Any] = {"cached_tokens": tokens.cached, "cache_write_tokens": tokens.written}
    if tokens.written:
        split = {"ttl_30m_tokens": tokens.written - tokens.written_long, "ttl_12h_tokens": tokens.written_long}
        details["cache_write_tokens_details"] = split
    text_format: dict[str, Any] = {"type": "text"}
    if settings.schema and not settings.tool:
        text_format = {"type": "json_schema", "description": None, "name": "output", "schema": settings.schema}
    return {
        "id": f"resp_{result.id}",
        "created_at": result.at,
        "status": status,
        "incomplete_details": {"reason": result.answer.reason or reason} if reason else None,
        "instructions": request.instructions,
        "max_output_tokens": settings.max_output_tokens,
        "model": result.model,
        "output": output,
        "text": {"format": text_format, "verbosity": "medium"},
        **_RESPONSE_DEFAULTS,
        "usage": {
            "input_tokens": tokens.input,
            "input_tokens_details": details,
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.input + tokens.output,
        },
    }


def _completion(request: ModelRequest, result: Result) -> dict[str, Any]:
    tokens, tool = result.tokens, request.settings.tool
    message: dict[str, Any] = {"role": "assistant", "content": None, "refusal": None, "annotations": []}
    if result.outcome == "refused":
        message["refusal"] = quoted(result.text or _REFUSAL)
    elif tool:
        function = {"name": tool, "arguments": quoted(result.text)}
        message["tool_calls"] = [{"id": f"call_{result.id}", "index": 0, "type": "function", "function": function}]
    elif result.text or not tokens.reasoning:
        message["content"] = _chunks(result.text) if result.answer.chunks else quoted(result.text)
    reason = result.answer.reason or _FINISH_REASONS.get(result.outcome, "tool_calls" if tool else "stop")
    return {
        "id": f"chatcmpl-{result.id}",
        "object": "chat.completion",
        "created": result.at,
        "model": result.model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": tokens.input,
            "completion_tokens": tokens.output,
            "total_tokens": tokens.input + tokens.output,
            "prompt_tokens_details": {
                "cached_tokens": tokens.cached,
                "cache_write_tokens": tokens.written,
                "audio_tokens": 0,
            },
            "completion_tokens_details": {
                "reasoning_tokens": tokens.reasoning,
                "audio_tokens": 0,
                "accepted_prediction_tokens": 0,
                "rejected_prediction_tokens": 0,
            },
        },
        "service_tier": "default",
        "system_fingerprint": None,
    }
