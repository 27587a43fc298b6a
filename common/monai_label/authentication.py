"""Token authentication. The token is the first segment of the URL path, which MONAI Label's own client can send."""

import os
import re
import secrets
import stat
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from io import UnsupportedOperation
from typing import Any

from ..errors import InputError

FORBIDDEN_BODY = b'{"detail": "Missing or wrong token: use the server URL that `edgeseg label` printed."}'


def resolve_token(token: str | None) -> str:
    """Return `token`, or else EDGESEG_LABEL_TOKEN, or else a random one. An empty `token` disables authentication."""
    if token is None:
        token = os.environ.pop("EDGESEG_LABEL_TOKEN", None) or secrets.token_hex(24)
    if token and not re.fullmatch(r"(?!\.+$)[A-Za-z0-9._~-]+", token):
        raise InputError("token is a URL path segment: expected only ASCII letters, digits and the characters ._~-")
    return token


class TokenMiddleware:
    """Mounts an ASGI application at `/<token>`, and answers every other request with HTTP 403."""

    def __init__(self, application: Callable[..., Awaitable[None]], token: str) -> None:
        self.application, self.token = application, token

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await self.application(scope, receive, send)
        elif secrets.compare_digest(scope["path"][1:].partition("/")[0].encode(), self.token.encode()):
            await self.application(scope | {"root_path": f"/{self.token}"}, receive, send)
        elif scope["type"] == "http":
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 403, "headers": headers})
            await send({"type": "http.response.body", "body": FORBIDDEN_BODY})
        else:
            await send({"type": "websocket.close"})


def restrict_redirected_output() -> None:
    """If standard output is a file, remove other users' access to it, because the token is printed there."""
    with suppress(UnsupportedOperation):  # an in-memory stream
        mode = os.fstat(sys.stdout.fileno()).st_mode
        if os.name == "posix" and stat.S_ISREG(mode) and mode & 0o077:
            try:
                os.fchmod(sys.stdout.fileno(), mode & 0o700)
            except OSError as error:
                raise InputError(
                    f"standard output is a file with mode {stat.S_IMODE(mode):o}, and cannot be set to 600 "
                    f"({error.strerror}): redirect it to a file that you own, since the token is printed there"
                ) from error
