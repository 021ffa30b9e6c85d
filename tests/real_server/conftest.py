import pytest

from tests.real_server import servers


@pytest.fixture(scope="session")
def llama_url(tmp_path_factory):
    servers.install()
    with servers.running_llama(tmp_path_factory.mktemp("llama")) as url:
        yield url


@pytest.fixture(scope="session")
def ogx_url(tmp_path_factory, llama_url):
    with servers.running_ogx(tmp_path_factory.mktemp("ogx"), llama_url) as url:
        yield url


@pytest.fixture(scope="session")
def embedder_url(tmp_path_factory):
    servers.install()
    with servers.running_embedder(tmp_path_factory.mktemp("embedder")) as url:
        yield url


@pytest.fixture
def routes(llama_url, ogx_url):
    """The options of `run_table` for each way to the model."""
    shared = {"temperature": 0, "max_output_tokens": 16, "poll_interval": 0.5, "wait_timeout": 900}
    ogx = shared | {"api_key": "unchecked"}
    direct = shared | {"tier": "standard", "max_concurrency": 2}
    return {
        "ogx-openai": ogx | {"model": "openai-chat:local/smol", "base_url": f"{ogx_url}/v1"},
        "ogx-anthropic": ogx | {"model": "anthropic:local/smol", "base_url": ogx_url},
        "llama": direct | {"model": "openai-chat:smol", "base_url": f"{llama_url}/v1"},
    }
