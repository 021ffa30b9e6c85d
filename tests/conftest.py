"""Keeps every test away from the developer's own keys and Airflow home, and spares it waits that prove nothing."""

import gc
import os
import shutil
import tempfile

import pytest

# Here, since a second import would make a second browser.
from tests.support.browser import chromium, window  # noqa: F401

AIRFLOW_HOME = tempfile.mkdtemp(prefix="deuz-tests-")
VENDORS = ("OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "AZURE_", "OPENROUTER_", "GROQ_", "MISTRAL_", "VERTEX_")

for name in list(os.environ):
    if name.startswith((*VENDORS, "AIRFLOW", "AWS_")):
        del os.environ[name]
os.environ.update(
    AIRFLOW_HOME=AIRFLOW_HOME,
    AIRFLOW__CORE__LOAD_EXAMPLES="False",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    BEDROCK_BATCH_ROLE_ARN="arn:aws:iam::123456789012:role/batches",
    GOOGLE_CLOUD_PROJECT="dummy-project",
    NO_GCE_CHECK="true",
)

# Only a power cut could tell the two apart, and both refuse a bad descriptor. Processes that tests start still sync.
os.fsync = os.fstat


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays to the end. Each search of it for garbage would stall whichever test was running."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    shutil.rmtree(AIRFLOW_HOME, ignore_errors=True)
