"""Checks AWS Signature Version 4. The date is signed, but not compared with any clock."""

import hashlib
import hmac
import re
from typing import NamedTuple
from urllib.parse import quote

from .wire import Call

_ALGORITHM = "AWS4-HMAC-SHA256"
_HEADER = re.compile(
    rf"{_ALGORITHM} Credential=([^/]+)/(\d{{8}})/([^/]+)/[^/]+/aws4_request, ?SignedHeaders=(\S+), ?Signature=(\w+)"
)


class Signature(NamedTuple):
    key: str
    day: str
    region: str
    header_names: str
    digest: str

    def fits(self, call: Call, service: str, secret: str) -> bool:
        moment, names = call.headers.get("x-amz-date", ""), self.header_names.split(";")
        if "host" not in names or not moment.startswith(self.day):
            return False
        request = [
            call.method,
            quote(call.raw_path),
            "&".join(f"{quote(name, safe='')}={quote(value, safe='')}" for name, value in sorted(call.query.items())),
            *(f"{name}:{' '.join(call.headers.get(name, '').split())}" for name in names),
            "",
            self.header_names,
            _sha256(call.body),
        ]
        scope = (self.day, self.region, service, "aws4_request")
        statement = "\n".join([_ALGORITHM, moment, "/".join(scope), _sha256("\n".join(request).encode())])
        digest = f"AWS4{secret}".encode()
        for step in (*scope, statement):
            digest = hmac.digest(digest, step.encode(), "sha256")
        return digest.hex() == self.digest


def signature_of(call: Call) -> Signature | None:
    match = _HEADER.fullmatch(call.headers.get("authorization", ""))
    return Signature(*match.groups()) if match else None


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
