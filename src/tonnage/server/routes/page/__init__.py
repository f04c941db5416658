"""The page that a browser gets at / and /memory: one static file, put together from those in this folder."""

import base64
import functools
import hashlib
from importlib.resources import files

from starlette.responses import HTMLResponse, Response

_INLINED = {"style": ("style.css",), "script": ("page.js", "memory.js", "chat.js")}


def page_response() -> Response:
    page, policy = _page()
    return HTMLResponse(page, headers={"Content-Security-Policy": policy, "Cache-Control": "no-store"})


@functools.cache
def _page() -> tuple[str, str]:
    """The page, and a policy that allows its own script and style and nothing else."""
    folder = files(__name__)
    page = folder.joinpath("index.html").read_text("utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "base-uri 'none'", "form-action 'none'"]
    for tag, names in _INLINED.items():
        source = "\n".join(folder.joinpath(name).read_text("utf-8") for name in names)
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{source}</{tag}>")
        policy.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'")
    return page, "; ".join(policy)
