"""The hosts that a model prefix can name. A host is a row of data over one of the protocols in this folder."""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache

from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.host import HOUR, MB, Host

_BEDROCK_NAME = re.compile(r"(.*/)?([a-z-]+\.)?(anthropic|amazon)\.(?P<own>[^:]+)(:.*)?")
_DIRECT_EMBEDDINGS = {"protocol": "openai-embeddings", "has_batches": False}


_OPENAI = Host(
    provider="openai",
    title="OpenAI",
    protocol="openai-responses",
    batch_api="openai",
    embedding={"": {"protocol": "openai-embeddings"}},
    base_url="https://api.openai.com/v1",
    base_url_variable="OPENAI_BASE_URL",
    domains=("openai.com",),
    key_variables=("OPENAI_API_KEY",),
    max_requests=50_000,
    max_bytes=200 * MB,
    price_list="openai",
    batch_discount_percent=50,
    long_cache_write_factor=2,
)

HOSTS = {
    "openai": _OPENAI,
    "openai-chat": replace(
        _OPENAI, protocol="openai-chat", embedding={"": _DIRECT_EMBEDDINGS | {"cuts_long_text": True}}, pdfs="inline"
    ),
    "anthropic": Host(
        provider="anthropic",
        title="Anthropic",
        protocol="anthropic",
        batch_api="anthropic",
        base_url="https://api.anthropic.com",
        base_url_variable="ANTHROPIC_BASE_URL",
        domains=("anthropic.com",),
        api_root="/v1",
        key_variables=("ANTHROPIC_API_KEY",),
        key_header="x-api-key",
        paging=("limit", "after_id"),
        # The later version refuses `temperature` and `top_p` even on the models that take them.
        headers={"anthropic-version": "2023-06-01"},
        max_requests=100_000,
        max_bytes=256 * MB,
        price_list="anthropic",
        batch_discount_percent=50,
    ),
    "gemini": Host(
        provider="gemini",
        title="Gemini",
        protocol="gemini",
        batch_api="gemini",
        embedding={"": {"protocol": "gemini-embeddings", "cuts_long_text": True}},
        base_url="https://generativelanguage.googleapis.com",
        base_url_variable="GOOGLE_GEMINI_BASE_URL",
        domains=("googleapis.com",),
        api_root="/v1beta",
        key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        key_header="x-goog-api-key",
        # Gemini publishes no count. This one keeps a batch that expires, and so returns nothing, a bounded loss.
        max_requests=200_000,
        max_bytes=2000 * MB,
        max_request_bytes=20 * MB,
        window_seconds=48 * HOUR,
        repeats_batch_schema=True,
        price_list="google",
        batch_discount_percent=50,
    ),
    "azure": Host(
        provider="azure",
        title="Azure OpenAI",
        protocol="openai-chat",
        batch_api="openai",
        embedding={"": _DIRECT_EMBEDDINGS},
        base_url=None,
        base_url_variable="AZURE_OPENAI_ENDPOINT",
        domains=("azure.com", "azure.us", "azure.cn", "microsoft.com"),
        api_root="/openai/v1",
        key_variables=("AZURE_OPENAI_API_KEY",),
        key_header="api-key",
        cloud="azure",
        max_requests=100_000,
        max_bytes=200 * MB,
        # Azure aims at 24 hours but lets a job run on, so money has to stay held for longer.
        window_seconds=7 * 24 * HOUR,
        pdfs="none",
    ),
    "openrouter": Host(
        provider="openrouter",
        title="OpenRouter",
        protocol="openai-chat",
        batch_api="openrouter",
        base_url="https://openrouter.ai/api/v1",
        base_url_variable="OPENROUTER_BASE_URL",
        domains=("openrouter.ai",),
        key_variables=("OPENROUTER_API_KEY",),
        max_requests=5_000,
        max_bytes=200 * MB,
        window_seconds=96 * HOUR,  # that of its slowest upstream provider
        effort_follows_cap=True,
        inline_attachments=False,
    ),
    "groq": Host(
        provider="groq",
        title="Groq",
        protocol="openai-chat",
        batch_api="openai",
        base_url="https://api.groq.com",
        base_url_variable="GROQ_BASE_URL",
        domains=("groq.com",),
        api_root="/openai/v1",
        key_variables=("GROQ_API_KEY",),
        max_requests=50_000,
        max_bytes=100 * MB,  # Its SDK says so, and its manual 200.
        uploads_expire=False,
        paging=(None, "cursor"),
        efforts=("none", "low", "medium", "high"),
        pdfs="none",
        price_list="groq",
        batch_discount_percent=50,
        batch_cache_discount=False,
    ),
    "mistral": Host(
        provider="mistral",
        title="Mistral",
        protocol="mistral",
        batch_api="mistral",
        embedding={"": {"protocol": "mistral-embeddings"}},
        base_url="https://api.mistral.ai",
        base_url_variable="MISTRAL_BASE_URL",
        domains=("mistral.ai",),
        api_root="/v1",
        key_variables=("MISTRAL_API_KEY",),
        max_requests=100_000,  # The smaller of the two figures in its manual.
        max_bytes=512 * MB,
        uploads_expire=False,
        paging=("page_size", "page"),
        price_list="mistral",
        batch_discount_percent=50,
    ),
    "bedrock": Host(
        provider="bedrock",
        title="Bedrock",
        protocol="bedrock-converse",
        batch_api="bedrock",
        variants={r"anthropic\.claude": {"protocol": "bedrock-claude"}},
        embedding={r"titan-embed-text": {"protocol": "bedrock-titan"}},
        base_url=None,
        base_url_variable="AWS_ENDPOINT_URL_BEDROCK",
        domains=("amazonaws.com", "api.aws"),
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        cloud="aws",
        staging="s3",
        least_requests=100,
        max_requests=50_000,  # The quota of many models. Some take twice that.
        max_bytes=1000 * MB,
        max_request_bytes=20 * MB,
        window_seconds=72 * HOUR,
        repeats_batch_schema=True,
        caches_in_batch=False,
        attachment_urls=False,
        price_list="aws",
        batch_discount_percent=50,
    ),
    "vertex": Host(
        provider="vertex",
        title="Vertex AI",
        protocol="vertex-gemini",
        batch_api="vertex",
        variants={
            "^claude": {
                "protocol": "vertex-claude",
                "max_requests": 100_000,
                "caches_in_batch": False,
                "attachment_urls": False,
            },
            "^gemini-embedding-001": {"batch_discount_percent": 20, "regional_percent": 100},
        },
        embedding={
            "^gemini-embedding-001": {"protocol": "vertex-embeddings"},
            "^gemini-embedding": {"protocol": "vertex-single-embeddings"},
        },
        base_url=None,
        base_url_variable="GOOGLE_VERTEX_BASE_URL",
        domains=("googleapis.com",),
        api_root="/v1",
        key_variables=("VERTEX_ACCESS_TOKEN",),
        cloud="google",
        staging="gs",
        max_requests=200_000,
        max_bytes=1000 * MB,
        max_request_bytes=20 * MB,
        window_seconds=96 * HOUR,  # It may queue for 72, and then runs for 24.
        repeats_batch_schema=True,
        one_schema_a_batch=True,
        regional_percent=110,
        price_list="google",
        batch_discount_percent=50,
    ),
}


@dataclass(frozen=True)
class ModelRef:
    """A model as users name it: a host's prefix, a colon, and the host's own name for it."""

    prefix: str
    name: str
    host: Host = field(repr=False)
    """As it serves this model."""
    embeds: bool = False

    @property
    def listed_name(self) -> str:
        """The name in lists of prices and capabilities. Gemini's API also takes it with `models/` in front."""
        return self.name.removeprefix("models/")

    @property
    def makers_name(self) -> str:
        """What the model's maker calls it, without what a fine-tune or a reseller adds."""
        if self.host.provider == "bedrock" and (found := _BEDROCK_NAME.fullmatch(self.name)):
            return found["own"] if self.embeds else re.sub(r"-v\d+$", "", found["own"])
        name = self.listed_name.removeprefix("ft:").partition(":")[0].replace("@", "-")
        maker, _, own = name.partition("/")
        if self.host.provider != "openrouter" or maker not in ("openai", "anthropic", "google"):
            return name
        return own.replace(".", "-") if maker == "anthropic" else own

    def __str__(self) -> str:
        return f"{self.prefix}:{self.name}"


@lru_cache(maxsize=256)
def parse_model(model: str, embeds: bool = False) -> ModelRef:
    """Split at the first colon only, since names such as `meta/llama:free` hold more."""
    prefix, colon, name = model.partition(":")
    if not colon or prefix not in HOSTS:
        covered = ", ".join(f"{each}:" for each in HOSTS)
        fault = f"The prefix {prefix!r} of model {model!r} is not supported" if colon else f"{model!r} has no prefix"
        raise BatchError(
            f"{fault}. Start the model with one of {covered} as in anthropic:claude-haiku-5-5.", "unsupported"
        )
    if not name or name != name.strip() or not name.isprintable():
        raise BatchError(f"The model {model!r} needs a name right after the colon, as in anthropic:claude-haiku-5-5.")
    host = HOSTS[prefix]
    variants = host.embedding if embeds else host.variants
    changes = next((changes for pattern, changes in variants.items() if re.search(pattern, name)), {})
    if embeds and not changes:
        raise BatchError(
            f"We can't get embeddings from {model}. Use an embedding model of openai:, azure:, gemini: or mistral:, "
            "Titan on bedrock:, a gemini-embedding model on vertex:, or a server of your own under openai-chat:.",
            "unsupported",
        )
    return ModelRef(prefix, name, replace(host, **changes), embeds)
