"""The pages for browsers. None has data in it: its script asks for that, with the API key."""

import base64
import hashlib
import re
from functools import cache
from importlib import resources

from starlette.requests import Request
from starlette.responses import Response

# Path: (the name of its .html and .css, its scripts, what its policy adds).
_PAGES = {
    "/": (
        "status",
        ("base.js", "plots.js", "fleet.js", "requests.js", "chat.js", "status.js"),
        # So no string can ever be parsed as HTML.
        ("require-trusted-types-for 'script'", "trusted-types 'none'"),
    ),
    "/docs": ("docs", ("base.js", "docs.js"), ()),
}
PATHS = frozenset(_PAGES)


async def show_status_page(request: Request) -> Response:
    return response("/")


async def show_docs(request: Request) -> Response:
    return response("/docs")


def response(path: str, locked: bool = False) -> Response:
    body, policy = _assemble(path)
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
def _assemble(path: str) -> tuple[bytes, str]:
    """The style and script are inline, since a browser cannot add the key when it fetches files."""
    name, scripts, rules = _PAGES[path]
    html, style, script = (
        _read(f"{name}.html"),
        _read(f"{name}.css"),
        "\n".join(map(_read, scripts)),
    )
    page = html.replace("<style></style>", f"<style>{style}</style>")
    page = page.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        "default-src 'none'",
        " ".join(["script-src", _digest(script), *re.findall(r'"(https://\S+\.js)"', html)]),
        " ".join(["style-src", _digest(style), *re.findall(r'"(https://\S+\.css)"', html)]),
        "connect-src 'self'",
        "img-src data:",
        "media-src blob:",  # Swagger UI plays speech
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        *rules,
    )
    return page.encode(), "; ".join(policy)


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
