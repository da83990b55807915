"""Access control: the token, the listening address, and rejection of cross-site requests."""

import base64
import binascii
import ipaddress
import os
import secrets
import socket

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ppm_lightning.errors import UserError

HEALTH_PATH = "/health"
TOKEN_VARIABLE = "PPM_TOKEN"
_MIN_TOKEN_LENGTH = 16
_TOKEN_COMMAND = f"export {TOKEN_VARIABLE}=$(python -c 'import secrets; print(secrets.token_urlsafe())')"


def read_token() -> str | None:
    """Read the token from the environment. An option would leak into configs, shell history and the process list."""
    token = os.environ.get(TOKEN_VARIABLE) or None
    if token and len(token) < _MIN_TOKEN_LENGTH:
        raise UserError(
            f"{TOKEN_VARIABLE} must have at least {_MIN_TOKEN_LENGTH} characters; got {len(token)}. "
            f"Generate one with: {_TOKEN_COMMAND}"
        )
    return token


def open_listener(host: str, port: int, token: str | None) -> socket.socket:
    """Bind a server socket. Without a `token`, `host` must be a loopback address."""
    if not 0 <= port < 2**16:
        raise UserError(f"`port` must be in [0, 65535]; got {port}.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if token is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise UserError(f"`host={host}` is not a loopback address, so it requires a token: {_TOKEN_COMMAND}")
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}. Change `host` or `port`.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle's algorithm delays small responses by 40 ms.
    return listener


class AuthMiddleware:
    """Rejects a request by its headers, before its body is read."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error_response = self._check_request(scope) if scope["type"] == "http" else None
        await (error_response or self.app)(scope, receive, send)

    def _check_request(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        is_navigation = scope["path"] == "/" and headers.get("sec-fetch-dest") == "document"
        if _is_cross_site(headers) and not is_navigation:
            return JSONResponse({"detail": "Cross-site requests are not allowed."}, 403)
        if not (scope["path"] == HEALTH_PATH or is_authorized(headers, self._token)):
            # With this challenge, a browser prompts for the token as a password.
            challenge = {"WWW-Authenticate": 'Basic realm="ppm serve"'}
            return JSONResponse({"detail": "Send the token, as in Authorization: Bearer TOKEN."}, 401, challenge)
        # An HTML form cannot send this type, and a cross-origin script needs a CORS preflight, which always fails.
        content_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if scope["method"] in ("POST", "PUT") and content_type != "application/json":
            return JSONResponse({"detail": "Send the events with Content-Type: application/json."}, 415)
        return None


def is_authorized(headers: Headers, token: str | None) -> bool:
    """Return True if `token` is None, or equals the bearer token or the Basic password."""
    if token is None:
        return True
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    secret = credentials.strip().encode("latin-1")
    if scheme.lower() == "basic":
        try:
            secret = base64.b64decode(secret).partition(b":")[2]
        except binascii.Error:
            return False
    return secrets.compare_digest(secret, token.encode())


def _is_cross_site(headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
