"""The page's server: who may ask, and how much. What the answers are is in `answers.py`.

Any website that the user has open can send requests to 127.0.0.1, and any user of the machine can. So every address
holds a random token. It is a part of the path, which lets the page use relative addresses under a proxy's prefix, and
needs no cookie, which a browser would send to every other port too.
"""

import contextlib
import json
import logging
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from diptych.configs.errors import UserError

log = logging.getLogger("diptych")

HOST = "127.0.0.1"
LOCAL_NAMES = (HOST, "localhost", "::1")
LARGEST_REQUEST = 64 << 10  # bytes, for the body and for the head
FILES = {
    "": ("index.html", "text/html"),
    "page.css": ("page.css", "text/css"),
    "icon.svg": ("icon.svg", "image/svg+xml"),
}
FILES |= {name: (name, "text/javascript") for name in ("page.js", "common.js", "grid.js", "classes.js", "display.js")}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class BadRequest(Exception):
    """One that the page never sends."""


class Answers(Protocol):
    def state(self) -> dict[str, Any]: ...

    def act(self, name: str, body: dict[str, Any]) -> dict[str, Any]: ...

    def image(self, number: int, size: str) -> tuple[bytes, str]: ...


class Server:
    """It has its port from the start, so a port that is taken is known before any work."""

    def __init__(self, port: int | None, proxy_host: str | None) -> None:
        self.token = secrets.token_urlsafe(24)
        self.proxy_host = proxy_host and _host_name(proxy_host.rpartition("://")[2])
        try:
            self.socket = socket.create_server((HOST, port or 0))
        except OSError as error:
            reason = (error.strerror or "").partition(" (")[0]
            raise UserError(f"Cannot listen on port {port}: {reason}. Give another --port, or none.") from None
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms for its body
        self.port = self.socket.getsockname()[1]
        self.url = f"http://{HOST}:{self.port}/{self.token}/"

    @contextlib.contextmanager
    def serving(self, answers: Answers) -> Iterator[None]:
        """In a thread of its own. Requests that have begun are finished before the block is left."""

        async def endpoint(request: Request) -> Response:
            try:
                response = await self._answer(request, answers)
            except HTTPException as refusal:
                response = _json({"error": refusal.detail}, refusal.status_code)
            except (BadRequest, ClientDisconnect) as error:
                response = _json({"error": str(error)}, 400)
            except UserError as error:
                response = _json({"error": str(error)}, 409)
            except Exception as error:
                log.exception("A request of the page failed. The labels that it confirmed before are saved.")
                response = _json({"error": f"Diptych failed: {error!r}. The terminal has the details."}, 500)
            response.headers.update({name: value for name, value in HEADERS.items() if name not in response.headers})
            return response

        config = uvicorn.Config(
            Starlette(routes=[Route("/{path:path}", endpoint, methods=["GET", "POST"])]),
            http="h11",
            h11_max_incomplete_event_size=LARGEST_REQUEST,
            ws="none",
            loop="asyncio",
            lifespan="off",
            proxy_headers=False,
            log_config=None,
            access_log=False,  # which would hold the token
            timeout_graceful_shutdown=5,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([self.socket],), daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()
            self.socket.close()

    async def _answer(self, request: Request, answers: Answers) -> Response:
        if sum(len(name) + len(value) for name, value in request.headers.raw) > LARGEST_REQUEST:
            raise _too_large()
        self._check_sender(request)
        route = self._after_token(request.scope["path"])
        if route is None:
            return RedirectResponse(f"{self.token}/")
        match request.method, route:
            case "GET", [name] if name in FILES:
                file, kind = FILES[name]
                return Response(Path(__file__).with_name("page").joinpath(file).read_bytes(), media_type=kind)
            case "GET", ["state"]:
                return await _in_thread(answers.state)
            case "GET", ["image", number, size] if number.isascii() and number.isdecimal() and len(number) < 10:
                content, kind = await run_in_threadpool(answers.image, int(number), size)
                return Response(content, media_type=kind, headers={"Cache-Control": "private, max-age=3600"})
            case "POST", [name]:
                body = await _read_body(request)
                return await _in_thread(lambda: answers.act(name, body))
        raise HTTPException(404, "There is nothing at this address.")

    def _check_sender(self, request: Request) -> None:
        """The port is not compared with ours, since a tunnel has its own."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        known = (*LOCAL_NAMES, *filter(None, [self.proxy_host]))
        if _host_name(host) not in known:
            raise HTTPException(
                403, "This page answers to localhost only. Behind a proxy, give label its name as --proxy_host."
            )
        if origin is None:
            return
        sender = origin.partition("://")[2]
        # A proxy may put its own Host. Then the browser's word counts, which no page can forge.
        is_own = sender == host or request.headers.get("sec-fetch-site") == "same-origin"
        if not is_own or _host_name(sender) not in known:
            raise HTTPException(403, "Other pages may not ask. Behind a proxy, give label its name as --proxy_host.")

    def _after_token(self, path: str) -> list[str] | None:
        """The path's last parts. What stands before the token is a proxy's. None if the slash after it is missing."""
        parts = path.split("/")
        for place, part in enumerate(parts):
            if secrets.compare_digest(part.encode(errors="replace"), self.token.encode()):
                return parts[place + 1 :] or None
        raise HTTPException(403, "The token is wrong or missing. Open the address that `diptych label` printed.")


def _host_name(host_and_port: str) -> str | None:
    try:
        address = urlsplit(f"//{host_and_port}")
    except ValueError:
        return None
    return address.hostname if address.username is None else None


async def _read_body(request: Request) -> dict[str, Any]:
    stated = request.headers.get("content-length", "0")
    if len(stated) > 20 or int(stated) > LARGEST_REQUEST:
        raise _too_large()
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":  # no form can send it
        raise HTTPException(415, "Send application/json.")
    content = b""
    async for chunk in request.stream():
        if len(content := content + chunk) > LARGEST_REQUEST:
            raise _too_large()
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(body := json.loads(content), dict):
            return body
    raise BadRequest("Send a JSON object.")


def _too_large() -> HTTPException:
    return HTTPException(413, f"A request may have at most {LARGEST_REQUEST >> 10} KiB.")


async def _in_thread(answer: Callable[[], dict[str, Any]]) -> Response:
    return _json(await run_in_threadpool(answer))


def _json(content: dict[str, Any], status: int = 200) -> Response:
    """In ASCII, since a file name need not be valid Unicode."""
    return Response(json.dumps(content), status, media_type="application/json")
