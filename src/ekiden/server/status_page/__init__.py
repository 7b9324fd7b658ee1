"""The page at `/`: one document with no data in it. Its script asks for the rest, with the key."""

import base64
import hashlib
from functools import cache
from importlib import resources

from fastapi import Response

_SCRIPTS = ("base.js", "plots.js", "fleet.js", "requests.js", "chat.js", "main.js")


def response(locked: bool = False) -> Response:
    body, policy = _assemble()
    headers = {
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-store",
    }
    if locked:
        headers["WWW-Authenticate"] = "Bearer"
    return Response(body, 401 if locked else 200, headers, "text/html")


@cache
def _assemble() -> tuple[bytes, str]:
    """The style and script are inline, since a browser cannot add the key when it fetches files."""
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    page = _read("page.html").replace("<style></style>", f"<style>{style}</style>")
    page = page.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        "default-src 'none'",
        f"script-src {_digest(script)}",
        f"style-src {_digest(style)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # so no string can ever be parsed as HTML
        "trusted-types 'none'",
    )
    return page.encode(), "; ".join(policy)


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
