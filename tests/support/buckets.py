"""`s3://` and `gs://` in memory, for the hosts that take their files through a bucket."""

import sys
from contextlib import contextmanager
from unittest.mock import patch

from tests.support.watched_store import WatchedStore

STAGING = {"bedrock": "s3://lake/staging", "vertex": "gs://lake/staging"}


def staging_for(model):
    """The options that a test of this model needs to send a few rows as a batch."""
    path = STAGING.get(model.partition(":")[0])
    return {"staging_path": path, "capabilities": {"least_batch_requests": 1}} if path else {}


@contextmanager
def buckets_for(sim, on_call=lambda operation, path, stage: None):
    """Gives the files by `bucket/key`. `on_call` hears of the product's calls, and not of the simulator's."""

    class Bucket(WatchedStore):
        protocol, cachable = "bucket", False

    class Heard(Bucket):
        pass

    Bucket.files = {}
    Bucket.on_call, Bucket.is_listed = staticmethod(lambda *_: None), staticmethod(lambda _: True)
    Heard.on_call, sim.storage = staticmethod(on_call), Bucket()
    with patch.dict(sys.modules["fsspec.registry"]._registry, s3=Heard, gs=Heard):
        yield Bucket.files
