"""What sets one host apart from the others, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from deuz_airflow.core.types.requests import Effort

HOUR = 3600
MB = 1_000_000

CloudName = Literal["aws", "google", "azure"]
Variants = Mapping[str, Mapping[str, Any]]
"""The fields that differ for some models. The first pattern that is found in a model's name gives them."""


@dataclass(frozen=True, kw_only=True)
class Host:
    """Where a provider is, how it takes a key, and how much one batch may hold."""

    provider: str
    title: str
    protocol: str
    """How request and reply bodies are spelt. It is a name in the registry, as is the next."""
    batch_api: str
    variants: Variants = field(default_factory=dict, hash=False)
    embedding: Variants = field(default_factory=dict, hash=False)
    """The same when a model is asked for embeddings. One that matches no pattern gives none."""
    base_url: str | None
    """None where every customer has their own, or where it follows from the region."""
    base_url_variable: str
    domains: tuple[str, ...]
    """The vendor's own domains: they need a key, and may be sent the one from the environment."""
    api_root: str = ""
    """The path under which the API lives. A base URL is taken with or without it."""
    key_variables: tuple[str, ...]
    key_header: str = "authorization"
    cloud: CloudName | None = None
    """Whose sign-in it takes in place of a key."""
    staging: Literal["s3", "gs"] | None = None
    """The store on which the user's own bucket holds a batch's files."""
    headers: dict[str, str] = field(default_factory=dict, hash=False)
    has_batches: bool = True
    least_requests: int = 1
    max_requests: int
    max_bytes: int
    max_request_bytes: int = 32 * MB
    window_seconds: int = 24 * HOUR
    """How long a batch may stay open."""
    uploads_expire: bool = True
    """An upload can be given a life, so that one that a crash leaves behind goes by itself."""
    paging: tuple[str | None, str] = ("limit", "after")
    """What a listing calls its page size, if it takes one, and its cursor."""
    efforts: tuple[Effort, ...] | None = None
    """Those that its API knows, where that is fewer than all."""
    repeats_batch_schema: bool = False
    """Its batches may ignore the schema's own field and still bill, so the instructions hold the schema too."""
    caches_in_batch: bool = True
    """False where a cache mark may fail a batch's request."""
    one_schema_a_batch: bool = False
    cuts_long_text: bool = False
    """See `Capabilities`."""
    effort_follows_cap: bool = False
    """It turns an effort into a share of `max_output_tokens`, so that a lower one changes the answer."""
    inline_attachments: bool = True
    """False where images and PDFs must be URLs."""
    attachment_urls: bool = True
    """False where they must be bytes."""
    pdfs: Literal["any", "inline", "none"] = "any"
    price_list: str | None = None
    """Its list in a rates file. None where a model's name does not fix its price, as with Azure's deployments."""
    batch_discount_percent: int | None = None
    """The published discount, for models with no listed batch rate. None where the host has no flat one."""
    batch_cache_discount: bool = True
    """False where that discount replaces the one for cached tokens."""
    regional_percent: int = 100
    """Of the listed rates, anywhere but at its global endpoint."""
    long_cache_write_factor: int | None = None
    """The price of a long cache write as a multiple of the input price, where the rates file has none."""
