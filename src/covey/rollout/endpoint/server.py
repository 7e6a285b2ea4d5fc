"""The HTTP server. A process has one, on loopback, with a thread and a loop that wait for neither agents nor model."""

import asyncio
import functools
import hashlib
import math
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from aiohttp import HttpVersion11, web

from covey.concurrency import in_thread, mark_retrieved
from covey.rollout.endpoint import Endpoint, response
from covey.rollout.endpoint.request import MODEL, ChatRequest, Refusal, too_large, wrong_key
from covey.rollout.endpoint.response import Answer
from covey.rollout.endpoint.session import Session

HOST = "127.0.0.1"
HEARTBEAT = 5.0  # seconds
_BACKLOG = 1 << 14  # all the episodes of a rollout connect at once
_OPEN_FILES = 1 << 16
_CARD = {"id": MODEL, "object": "model", "created": 0, "owned_by": "covey"}
_starting = threading.Lock()


class Server:
    """Finds each request's session by its key."""

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._calls_under_way = 0
        self._last_call_ended = 0.0
        _allow_many_connections()
        listener = socket.create_server((HOST, 0), backlog=_BACKLOG)
        self.base_url = f"http://{HOST}:{listener.getsockname()[1]}/v1"
        loop = asyncio.new_event_loop()
        in_thread(loop.run_forever)
        asyncio.run_coroutine_threadsafe(self._start(listener), loop).result()

    async def _start(self, listener: socket.socket) -> None:
        app = web.Application(middlewares=[_in_openais_shape])
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get(f"/v1/models/{MODEL}", self._show_model)
        # Only a client closes a connection: one that the server closed for being idle could have a request on its way.
        runner = web.AppRunner(
            app, handler_cancellation=True, keepalive_timeout=math.inf, auto_decompress=False, access_log=None
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()

    @contextmanager
    def serving(self, session: Session) -> Iterator[Endpoint]:
        key = f"covey-{secrets.token_urlsafe(32)}"
        self._sessions[key] = session
        try:
            yield Endpoint(self.base_url, key, MODEL)
        finally:
            del self._sessions[key]
            session.close()

    @property
    def idle_seconds(self) -> float:
        """Since any episode had a call under way."""
        return 0.0 if self._calls_under_way else time.monotonic() - self._last_call_ended

    def _session_of(self, http: web.Request) -> Session:
        scheme, _, key = http.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or (session := self._sessions.get(key)) is None:
            raise wrong_key()
        return session

    async def _list_models(self, http: web.Request) -> web.Response:
        self._session_of(http)
        return web.json_response({"object": "list", "data": [_CARD]})

    async def _show_model(self, http: web.Request) -> web.Response:
        self._session_of(http)
        return web.json_response(_CARD)

    async def _complete(self, http: web.Request) -> web.Response:
        session = self._session_of(http)
        if (http.content_length or 0) > session.most_bytes:
            raise too_large()
        body = await http.clone(client_max_size=session.most_bytes).read()
        request = ChatRequest.read(body)
        digest = hashlib.blake2b(body, digest_size=16).digest()
        is_retry = http.headers.get("X-Stainless-Retry-Count", "0") != "0"  # as OpenAI's clients mark one
        answer = session.answer_to_repeat(digest) if is_retry else None
        answer = answer or await self._answer(http, session, request, digest)
        if request.stream:
            return web.Response(text=response.events(answer, request), content_type="text/event-stream")
        return web.json_response(response.completion(answer, request))

    async def _answer(self, http: web.Request, session: Session, request: ChatRequest, digest: bytes) -> Answer:
        """It is cancelled if the client goes away."""
        call = session.begin(request, digest)
        waiting = asyncio.wrap_future(call.future)
        waiting.add_done_callback(mark_retrieved)
        outcome: Answer | Refusal | None = None
        self._calls_under_way += 1
        try:
            while not (await asyncio.wait([waiting], timeout=HEARTBEAT))[0]:
                _keep_waiting(http)
            outcome = waiting.result()
            return outcome
        except Refusal as refusal:
            outcome = refusal
            raise
        finally:
            self._last_call_ended = time.monotonic()
            self._calls_under_way -= 1
            session.settle(call, outcome)


def _keep_waiting(http: web.Request) -> None:
    """An interim response restarts the client's read timeout, and leaves the status open."""
    # Python's http.client skips only 100, and Node's fetch skips any other.
    status = b"100 Continue" if "python" in http.headers.get("User-Agent", "").lower() else b"102 Processing"
    if http.version >= HttpVersion11 and http.transport is not None:
        http.transport.write(b"HTTP/1.1 " + status + b"\r\n\r\n")


@web.middleware
async def _in_openais_shape(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        refusal = too_large()
    except web.HTTPException as error:
        message = "Covey serves POST /v1/chat/completions and GET /v1/models. Set the client to use chat completions."
        refusal = Refusal(message, "unknown_url", status=error.status)
    except Refusal as error:
        refusal = error
    return web.json_response(refusal.body, status=refusal.status)


def _allow_many_connections() -> None:
    """Each takes two file descriptors here, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            with suppress(ValueError, OSError):  # macOS has a ceiling of its own
                resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES), hard))


def server() -> Server:
    """This process's. It lasts as long as the process, so that a key which has died gets an answer that says so."""
    with _starting:
        return _server_of(os.getpid())


@functools.cache
def _server_of(process: int) -> Server:
    return Server()
