"""Amazon Bedrock: its invocation jobs, and the lines in which they give each protocol's replies."""

import re
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any, Generic, TypeVar

import msgspec

from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers import anthropic_messages, bedrock_converse, embeddings
from deuz_airflow.core.providers.base import (
    ID,
    Call,
    Framing,
    Payload,
    Protocol,
    StagingBatchApi,
    Wire,
    present,
    segment,
)
from deuz_airflow.core.providers.codec import encode, unix_seconds
from deuz_airflow.core.providers.host import HOUR
from deuz_airflow.core.providers.hosts import ModelRef
from deuz_airflow.core.providers.listing import Listing, read_page
from deuz_airflow.core.providers.outcomes import Fault, errored
from deuz_airflow.core.types.batches import BatchStatus, Counts, State
from deuz_airflow.core.types.replies import Reply

Body = TypeVar("Body")

_STATES: dict[str, State] = {
    **dict.fromkeys(("Submitted", "Validating", "Scheduled"), "pending"),
    **dict.fromkeys(("PartiallyCompleted", "Expired"), "expired"),
    "Stopping": "cancelling",
    "Stopped": "cancelled",
    "Completed": "completed",
    "Failed": "failed",
}
_LONGEST_NAME = 63
_ROLE = re.compile(r"arn:aws[a-z-]*:iam::\d{12}:role/\S+")
_TOO_FEW = ' Give this model\'s minimum as capabilities={"least_batch_requests": ...}.'


class _Error(Wire, rename="camel"):
    error_code: int | str | None = None
    error_message: str | None = None


class _Line(Wire, Generic[Body], rename="camel"):
    custom_id: Any = msgspec.field(default=None, name="recordId")
    model_output: Body | None = None
    error: _Error | str | None = None


def _in_jobs(protocol: Protocol) -> Protocol:
    def read_line(line: _Line[Any]) -> Reply:
        if line.model_output is not None:
            return protocol.read_body(line.model_output)
        error = line.error if isinstance(line.error, _Error) else _Error(error_message=line.error)
        code = int(str(error.error_code)) if str(error.error_code).isdecimal() else error.error_code
        fault = Fault(error.error_message, code=code)
        return errored(fault.implied_status, fault)

    line = msgspec.json.Decoder(_Line[protocol.body.type])  # type: ignore[name-defined]
    return replace(
        protocol, line=line, read_line=read_line, body_in_line=("modelOutput",), ids_in_line=(("recordId",),)
    )


_CLAUDE = replace(
    anthropic_messages.PROTOCOL, path="/invoke", write=partial(anthropic_messages.write_for_cloud, "bedrock-2023-05-31")
)
_OTHERS = replace(_CLAUDE, takes_cache_marks=lambda _: False, dearest_cache_write=lambda _: None)
"""Bedrock takes the same subset of schemas for every model."""
CLAUDE = _in_jobs(_CLAUDE)
CONVERSE = _in_jobs(
    replace(
        _OTHERS,
        path="/converse",
        write=bedrock_converse.write,
        body=msgspec.json.Decoder(bedrock_converse.Body),
        read_body=bedrock_converse.read_body,
        usage=bedrock_converse.Tokens,
        option_names=bedrock_converse.option_names,
    )
)
TITAN = _in_jobs(
    replace(
        _OTHERS,
        write=embeddings.write_titan,
        body=msgspec.json.Decoder(embeddings.TitanBody),
        read_body=embeddings.read_titan,
    )
)


class _Folder(Wire, rename="camel"):
    s3_uri: str = ""


class _Output(Wire, rename="camel"):
    s3_output_data_config: _Folder = msgspec.field(default_factory=_Folder)


class _Job(Wire, rename="camel"):
    job_arn: str
    job_name: str | None = None
    status: str = "Submitted"
    message: str | None = None
    submit_time: Any = None
    job_expiration_time: Any = None
    total_record_count: int | None = None
    success_record_count: int | None = None
    error_record_count: int | None = None
    output_data_config: _Output = msgspec.field(default_factory=_Output)

    def normalized(self) -> BatchStatus:
        state, message = _STATES.get(self.status, "running"), self.message or ""
        return BatchStatus(
            id=self.job_arn.rpartition("/")[2],
            state=state,
            provider_state=self.status,
            counts=Counts(self.total_record_count or 0, self.success_record_count or 0, self.error_record_count or 0),
            created_at=unix_seconds(self.submit_time),
            expires_at=unix_seconds(self.job_expiration_time),
            error=(message + _TOO_FEW * ("less records" in message) or None) if state == "failed" else None,
            label=self.job_name,
            result_refs=StagingBatchApi.refs(self.output_data_config.s3_output_data_config.s3_uri),
        )


class BedrockJobs(StagingBatchApi):
    batch_decoder = msgspec.json.Decoder(_Job, strict=False)
    path = "model-invocation-job"
    idempotent = True
    name_pattern = r"[-!_*'().a-zA-Z0-9]+"

    @staticmethod
    def framing(model: ModelRef) -> Framing:
        return Framing(b'{"recordId":"%b","modelInput":' % ID, position=b"%06d")

    @staticmethod
    def id_start(token: str) -> str:
        """Older pages of the manual ask for ids of exactly 11 letters and digits."""
        return sha256(token.encode()).hexdigest()[:5]

    def check(self) -> None:
        if not _ROLE.fullmatch(self.place.batch_role_arn):
            raise BatchError(
                "Bedrock's batches need a role that it can assume to reach your bucket, as in "
                "arn:aws:iam::123456789012:role/name. Give it as `batch_role_arn`, in the connection's extras or in "
                '`cloud`, or set BEDROCK_BATCH_ROLE_ARN. With tier="standard" none is needed.'
            )

    def create(self, payload: Payload, token: str, upload_id: str | None, display_name: str | None) -> Call:
        words = re.findall("[a-zA-Z0-9]+", display_name or "") or ["deuz"]
        job = present(
            jobName=f"{'-'.join(words)[: _LONGEST_NAME - len(token) - 1]}-{token}",
            clientRequestToken=token,
            roleArn=self.place.batch_role_arn,
            modelId=self.model.name,
            modelInvocationType="Converse" if self.model.host.protocol == "bedrock-converse" else None,
            inputDataConfig={"s3InputDataConfig": {"s3Uri": f"{upload_id}{self.INPUT}"}},
            outputDataConfig={"s3OutputDataConfig": {"s3Uri": f"{upload_id}{self.RESULTS}"}},
            timeoutDurationInHours=self.model.host.window_seconds // HOUR,
        )
        return Call("POST", f"{self.url}/{self.path}", content=encode(job))

    def listing(self, size: int, cursor: str | None) -> Call:
        asked = present(maxResults=size, nextToken=cursor, sortBy="CreationTime", sortOrder="Descending")
        return Call("GET", f"{self.url}/{self.path}s", asked)

    def read_listing(self, cursor: str | None, content: bytes) -> Listing:
        return read_page(content, "invocationJobSummaries", "nextToken", self.read_status)

    def cancel(self, batch_id: str) -> Call:
        return Call("POST", f"{self.status(batch_id).url}/stop")

    def result_files(self, batch: BatchStatus, paths: list[str]) -> list[str]:
        return [path for path in paths if path.endswith(".jsonl.out")]

    def ask(self, path: str, body: bytes) -> Call:
        return Call("POST", f"{self.place.direct_url}/model/{segment(self.model.name)}{path}", content=body)
