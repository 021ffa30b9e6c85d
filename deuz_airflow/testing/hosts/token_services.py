"""Google's OAuth token endpoint and AWS's STS. Both give credentials of the main account to whoever asks."""

from dataclasses import replace
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

from deuz_airflow.core.clock import WALL_CLOCK

from ..backend import Backend
from ..host import Host
from ..wire import Call, Rejection, Response, json_response, rfc3339
from .openai import OPENAI


def oauth_token(backend: Backend, host: Host, call: Call) -> Response:
    token, seconds = backend.credentials.new_token(), int(backend.switches.token_seconds)
    return json_response({"access_token": token, "expires_in": seconds, "token_type": "Bearer"})


def assume_role(backend: Backend, host: Host, call: Call) -> Response:
    form = dict(parse_qsl(call.body.decode()))
    if form.get("Action") != "AssumeRole" or "RoleArn" not in form:
        raise Rejection(400, "The simulator's STS knows only AssumeRole, with a RoleArn.")
    session = backend.credentials.new_session()
    # botocore compares this with the real time, and would refuse a date from a manual clock that is behind it.
    expiration = rfc3339(WALL_CLOCK.now() + backend.switches.token_seconds)
    body = f"""<AssumeRoleResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/"><AssumeRoleResult>
        <Credentials>
            <AccessKeyId>{session.key}</AccessKeyId>
            <SecretAccessKey>{session.secret}</SecretAccessKey>
            <SessionToken>{session.token}</SessionToken>
            <Expiration>{expiration}</Expiration>
        </Credentials>
        <AssumedRoleUser>
            <AssumedRoleId>simulated:{escape(form.get("RoleSessionName", ""))}</AssumedRoleId>
            <Arn>{escape(form["RoleArn"])}</Arn>
        </AssumedRoleUser>
    </AssumeRoleResult></AssumeRoleResponse>"""
    return Response(body.encode(), headers={"content-type": "text/xml"})


TOKEN_SERVICES = replace(
    OPENAI,
    name="tokens",
    prefix="",
    routes=[("POST", "/oauth/token", "token", oauth_token), ("POST", "/sts/?", "token", assume_role)],
    error_body=lambda error: {"error": error.code or "invalid_request", "error_description": error.message},
)
