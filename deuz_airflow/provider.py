"""What Airflow reads to register the provider."""

from typing import Any

from deuz_airflow.core.providers.hosts import HOSTS

PROVIDERS = list(dict.fromkeys(host.provider for host in HOSTS.values()))
CLOUD_FIELDS = {
    "cloud_conn_id": ("Cloud connection", "An aws, google_cloud_platform or azure connection, in place of a key."),
    "region": ("AWS region", "For Bedrock."),
    "batch_role_arn": ("Batch role", "The role that Bedrock assumes to reach your bucket."),
    "project": ("Google project", "For Vertex AI."),
    "location": ("Google location", "For Vertex AI. It is global by default."),
}
FORM_BEHAVIOUR = {
    "hidden-fields": ["login", "port", "schema"],
    "relabeling": {"host": "Base URL", "password": "API key"},
    "placeholders": {"host": "Empty for the provider's own"},
}


def get_provider_info() -> dict[str, Any]:
    connection = {
        "connection-type": "deuz",
        "hook-class-name": "deuz_airflow.hooks.DeuzHook",
        "hook-name": "Deuz",
        "conn-fields": {
            "provider": {
                "label": "Provider",
                "description": "Whose key this is. A model of any other provider is then refused.",
                "schema": {"type": ["string", "null"], "enum": PROVIDERS},
            },
            "headers": {
                "label": "Headers",
                "description": 'Sent with every call, as in {"OpenAI-Project": "proj_123"}.',
                "schema": {"type": ["object", "null"]},
            },
            **{
                name: {"label": label, "description": description, "schema": {"type": ["string", "null"]}}
                for name, (label, description) in CLOUD_FIELDS.items()
            },
        },
        "ui-field-behaviour": FORM_BEHAVIOUR,
    }
    return {
        "package-name": "deuz-airflow",
        "name": "Deuz",
        "description": "Tables through LLM batch APIs.",
        "connection-types": [connection],
        "extra-links": ["deuz_airflow.tasks.link.BatchesLink"],
        "task-decorators": [{"name": "deuz_batch", "class-name": "deuz_airflow.decorators.deuz_batch_task"}],
    }
