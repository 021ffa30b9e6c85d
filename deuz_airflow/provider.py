"""What Airflow reads to register the provider."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {"package-name": "deuz-airflow", "name": "Deuz", "description": "Tables through LLM batch APIs."}
