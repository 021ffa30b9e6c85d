"""The modules behind the names in a host's row."""

from deuz_airflow.core.providers import (
    anthropic_messages,
    bedrock,
    embeddings,
    gemini_content,
    mistral,
    openai_chat,
    openai_responses,
    vertex,
)
from deuz_airflow.core.providers.anthropic_batches import AnthropicBatches
from deuz_airflow.core.providers.base import BatchApi, Protocol
from deuz_airflow.core.providers.gemini_batches import GeminiBatches
from deuz_airflow.core.providers.openai_batches import OpenAIBatches
from deuz_airflow.core.providers.openrouter import OpenRouterBatches

PROTOCOLS: dict[str, Protocol] = {
    "openai-responses": openai_responses.PROTOCOL,
    "openai-chat": openai_chat.PROTOCOL,
    "mistral": mistral.PROTOCOL,
    "anthropic": anthropic_messages.PROTOCOL,
    "gemini": gemini_content.PROTOCOL,
    "bedrock-claude": bedrock.CLAUDE,
    "bedrock-converse": bedrock.CONVERSE,
    "vertex-gemini": vertex.GEMINI,
    "vertex-claude": vertex.CLAUDE,
    "openai-embeddings": embeddings.OPENAI,
    "mistral-embeddings": embeddings.MISTRAL,
    "gemini-embeddings": embeddings.GEMINI,
    "vertex-embeddings": vertex.EMBEDDINGS,
    "vertex-single-embeddings": vertex.SINGLE_EMBEDDINGS,
    "bedrock-titan": bedrock.TITAN,
}

BATCH_APIS: dict[str, type[BatchApi]] = {
    "openai": OpenAIBatches,
    "anthropic": AnthropicBatches,
    "gemini": GeminiBatches,
    "openrouter": OpenRouterBatches,
    "mistral": mistral.MistralBatches,
    "bedrock": bedrock.BedrockJobs,
    "vertex": vertex.VertexJobs,
}
