"""Signing in to a cloud with credentials that expire. Each cloud's own library finds and refreshes them.

That may block, so it never runs on an event loop.
"""

import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import httpx

from deuz_airflow.core import errors
from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.base import Place
from deuz_airflow.core.providers.host import Host

_REGION = re.compile(r"[a-z][a-z0-9-]*")
_MISSING_OR_REFUSED = re.compile(
    r"(No|Partial|Default)Credentials|CredentialUnavailable|ClientAuthentication|NotFound|NoRegion|SSO"
    r"|(Type|Attribute)Error|AccessDenied|InvalidClientTokenId"
    r"|ExpiredToken|SignatureDoesNotMatch|invalid_(grant|client)|necessary fields"
)
"""In the class or the words of a library's error. Any other fault may pass, as a busy token service's does."""
_MARGIN_SECONDS = 300


class Cloud(ABC):
    """`given["credentials"]` is the library's own object, or a function that gives one. Thread-safe."""

    extra: ClassVar[str]
    refusal: ClassVar[int] = 401
    """The HTTP status for credentials that have expired."""
    variables: ClassVar[Mapping[str, str]] = {}
    """Its settings, each with the environment variable that stands in for it."""

    def __init__(self, host: Host, given: Mapping[str, Any]) -> None:
        self._title, self._given = host.title, given
        self._lock = threading.RLock()
        self._found: Any = None
        self._was_refused = False

    def default_url(self) -> str | None:
        return None

    def place(self, url: str, *, signs_in: bool) -> Place:
        return Place(url, url)

    def sign(self, request: httpx.Request) -> Mapping[str, str]:
        """The headers for one attempt."""
        with self._lock, self._explained():
            was_refused, self._was_refused = self._was_refused, False
            self._found = None if was_refused else self._found
            return self._headers(self._credentials(), request, was_refused)

    def forget(self) -> None:
        """The host has refused them, perhaps because they ended sooner than their library knew. It never blocks."""
        self._was_refused = True

    @abstractmethod
    def _usual_chain(self) -> Any: ...

    @abstractmethod
    def _headers(self, credentials: Any, request: httpx.Request, was_refused: bool) -> Mapping[str, str]: ...

    def _credentials(self) -> Any:
        with self._lock, self._explained():
            if self._found is None:
                given = self._given.get("credentials") or self._usual_chain
                self._found = given() if callable(given) else given
            return self._found

    def _setting(self, name: str) -> str:
        return str(self._given.get(name) or os.environ.get(self.variables[name], "")).strip()

    def _required(self, name: str, value: str | None, pattern: re.Pattern[str] = _REGION) -> str:
        if not value or not pattern.fullmatch(value):
            fault = f"has no {name} {value!r}" if value else f"needs a {name}"
            raise BatchError(
                f"{self._title} {fault}. Give `{name}` in the connection's extras or in `cloud`, or set "
                f"{self.variables[name]}."
            )
        return value

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BatchError:
            raise
        except ImportError as error:
            raise BatchError(
                f"There is no API key for {self._title}, and signing in without one needs {error.name}. Give a key, "
                f"or install deuz-airflow[{self.extra}].",
                "unsupported",
            ) from None
        except Exception as error:
            message = f"Signing in to {self._title} failed ({type(error).__name__}: {' '.join(str(error).split())})."
            if not _MISSING_OR_REFUSED.search(message):
                raise errors.NetworkError(f"{message} If that lasts, check the credentials.", sent=False) from None
            advice = "Check this machine's cloud credentials, or in Airflow the connection that cloud_conn_id names."
            raise errors.AuthenticationError(f"{message} {advice}", status_code=401) from None


class Aws(Cloud):
    """Its credentials are a session of boto3 or botocore."""

    extra, refusal = "bedrock", 403
    variables: ClassVar = {"region": "AWS_REGION", "batch_role_arn": "BEDROCK_BATCH_ROLE_ARN"}

    def default_url(self) -> str:
        return f"https://bedrock.{self._region()}.amazonaws.com"

    def place(self, url: str, *, signs_in: bool) -> Place:
        runtime = re.sub(r"^https://bedrock(?=(-fips)?\.[\w-]+\.(amazonaws\.com|api\.aws)$)", r"\g<0>-runtime", url)
        given = os.environ.get("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "").rstrip("/")
        return Place(url, given or runtime, batch_role_arn=self._setting("batch_role_arn"))

    def _region(self) -> str:
        if not (region := self._setting("region")):
            session = self._credentials()
            region = session.region_name if hasattr(session, "region_name") else session.get_config_variable("region")
        return self._required("region", region)

    def _usual_chain(self) -> Any:
        from botocore.session import get_session

        session = get_session()
        if region := self._setting("region"):
            session.set_config_variable("region", region)
        return session

    def _headers(self, credentials: Any, request: httpx.Request, was_refused: bool) -> Mapping[str, str]:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        found = credentials.get_credentials()
        signed = AWSRequest(request.method, str(request.url), data=request.content)
        SigV4Auth(found and found.get_frozen_credentials(), "bedrock", self._region()).add_auth(signed)
        return dict(signed.headers)


class Google(Cloud):
    """Its credentials may come in a pair with their project, as `google.auth.default` gives them."""

    extra = "vertex"
    variables: ClassVar = {"project": "GOOGLE_CLOUD_PROJECT", "location": "GOOGLE_CLOUD_LOCATION"}
    _SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)

    def default_url(self) -> str:
        location = self._location()
        if location in ("us", "eu"):
            return f"https://aiplatform.{location}.rep.googleapis.com"
        return f"https://{'' if location == 'global' else location + '-'}aiplatform.googleapis.com"

    def place(self, url: str, *, signs_in: bool) -> Place:
        project: str | None = self._setting("project")
        if signs_in and not project:
            project = _pair(self._credentials())[1]
        return Place(url, url, self._required("project", project, re.compile(r"[\w.:-]+")), self._location())

    def _location(self) -> str:
        return self._required("location", self._setting("location") or "global")

    def _usual_chain(self) -> Any:
        import google.auth

        return google.auth.default(self._SCOPES)

    def _headers(self, credentials: Any, request: httpx.Request, was_refused: bool) -> Mapping[str, str]:
        from google.auth.credentials import with_scopes_if_required
        from google.auth.transport.requests import Request

        self._found = credentials = with_scopes_if_required(_pair(credentials)[0], self._SCOPES)  # type: ignore[no-untyped-call]
        if was_refused or not credentials.valid:
            credentials.refresh(Request())
        headers: dict[str, str] = {}
        credentials.apply(headers)
        return headers


def _pair(found: Any) -> tuple[Any, str | None]:
    return found if isinstance(found, tuple) else (found, getattr(found, "project_id", None))


class Azure(Cloud):
    extra = "entra"
    _token: Any = None

    def _usual_chain(self) -> Any:
        from azure.identity import DefaultAzureCredential

        return DefaultAzureCredential()

    def _headers(self, credentials: Any, request: httpx.Request, was_refused: bool) -> Mapping[str, str]:
        # Not every kind of credential keeps its token, and Azure's command line takes a second to give one.
        if was_refused or self._token is None or self._token.expires_on < time.time() + _MARGIN_SECONDS:
            domain = next((each for each in ("azure.us", "azure.cn") if request.url.host.endswith(each)), "azure.com")
            self._token = credentials.get_token(f"https://cognitiveservices.{domain}/.default")
        return {"authorization": f"Bearer {self._token.token}"}


CLOUDS: dict[str | None, type[Cloud]] = {"aws": Aws, "google": Google, "azure": Azure}


def open_cloud(host: Host, given: Mapping[str, Any] | None) -> Cloud | None:
    kind = CLOUDS.get(host.cloud)
    known = [*kind.variables, "credentials"] if kind else []
    if given is not None and not isinstance(given, Mapping):
        raise BatchError('`cloud` must be a dict, such as {"region": "eu-west-1"}.')
    if unknown := [name for name in given or () if name not in known]:
        mend = f"It takes {', '.join(known)}, and headers go under `headers`" if known else "It takes an API key"
        raise BatchError(f"{host.title} has no setting {unknown[0]!r}, in `cloud` or in a connection's extras. {mend}.")
    return kind(host, given or {}) if kind else None
