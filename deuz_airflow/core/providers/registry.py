"""The modules behind the names in a host's row."""

from . import anthropic_messages, gemini_content, openai_chat, openai_responses
from .anthropic_batches import AnthropicBatches
from .base import BatchApi, Protocol
from .gemini_batches import GeminiBatches
from .openai_batches import OpenAIBatches
from .openrouter import OpenRouterBatches

PROTOCOLS: dict[str, Protocol] = {
    "openai-responses": openai_responses.PROTOCOL,
    "openai-chat": openai_chat.PROTOCOL,
    "anthropic": anthropic_messages.PROTOCOL,
    "gemini": gemini_content.PROTOCOL,
}

BATCH_APIS: dict[str, type[BatchApi]] = {
    "openai": OpenAIBatches,
    "anthropic": AnthropicBatches,
    "gemini": GeminiBatches,
    "openrouter": OpenRouterBatches,
}
