"""Tells a provider's own status in an unknown form, which will stay so, from a proxy's garbage, which passes."""

import msgspec

from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.base import BatchApi
from deuz_airflow.core.providers.codec import encode, plain
from deuz_airflow.core.types.batches import BatchStatus


class UnreadableStatusError(BatchError):
    """Worth a few more looks, in case the batch is between two states, but not worth waiting out."""


def read_status(api: BatchApi, batch_id: str, content: bytes) -> BatchStatus:
    try:
        return api.read_status(content)
    except msgspec.ValidationError as error:
        # Without its opening quote, since it may end a longer name.
        if encode(batch_id)[1:] not in content or plain(content) is None:
            raise
        raise UnreadableStatusError(
            f"The status of batch {batch_id} can't be read: {error}. The batch is left as it is. Check that the "
            "model's prefix fits the server, and whether a newer deuz-airflow reads it.",
            "provider",
        ) from None
