"""The endpoints."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sparsexpert.server.access import Access
from sparsexpert.server.requests import ApiError, ChatBody, CompletionBody, parse_body
from sparsexpert.server.responses import Responder
from sparsexpert.server.service import Answers, Service

_BODY_SECONDS = 60
#: When the server is stopped, answers in the making get this long to finish.
_GRACE_SECONDS = 5


async def _read(request: Request, most: int) -> bytes:
    too_large, content = (
        ApiError(413, f"The body is over the limit of {most:,} bytes.", "request_too_large"),
        bytearray(),
    )
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                if len(content) + len(part) > most:
                    raise too_large
                content += part
    except TimeoutError, ClientDisconnect:
        raise ApiError(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
    return bytes(content)


async def _cancel_when_gone(request: Request, answers: Answers) -> None:
    """A client that has left, and a response that has ended, both show as a disconnect."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        answers.cancel()


def _event(content: Any) -> str:
    return f"data: {json.dumps(content)}\n\n"


async def _events(answers: Answers, responder: Responder, with_usage: bool) -> AsyncIterator[str]:
    begun = set[int]()
    try:
        async for piece in answers.pieces():
            yield _event(responder.chunk(piece, piece.choice not in begun))
            begun.add(piece.choice)
            await asyncio.sleep(0)  # or a backlog would be written out before a lost connection is noticed
    except ApiError as error:
        yield _event(error.body)
        return
    yield (_event(responder.whole([])) if with_usage else "") + "data: [DONE]\n\n"


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}; POST to /v1/chat/completions or /v1/completions.")
    found = error if isinstance(error, ApiError) else ApiError(500, f"The server failed ({type(error).__name__}).")
    return JSONResponse(found.body, found.status, {"retry-after": "1"} if found.status == 429 else None)


def create_app(service: Service, access: Access) -> FastAPI:
    """Return the ASGI application."""

    async def check(request: Request) -> None:
        access.check(request.headers, needs_key=request.scope["route"].path != "/health")

    handlers: Any = dict.fromkeys((ApiError, HTTPException, Exception), _refusal)
    app = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(check)], exception_handlers=handlers)
    model = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "sparsexpert"}
    watchers = set[asyncio.Task[None]]()  # the loop holds tasks only weakly

    async def answer(kind: type[ChatBody | CompletionBody], request: Request) -> Response:
        body: Any = parse_body(kind, await _read(request, service.most_bytes))
        answers = await service.start(body)
        watchers.add(watcher := asyncio.create_task(_cancel_when_gone(request, answers)))
        watcher.add_done_callback(watchers.discard)
        responder = Responder(body, answers, service.tokenizer)
        if body.stream:
            events = _events(answers, responder, body.stream_options.include_usage)
            return StreamingResponse(events, headers={"cache-control": "no-cache"}, media_type="text/event-stream")
        return JSONResponse(responder.whole([piece async for piece in answers.pieces()]))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(ChatBody, request)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(CompletionBody, request)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        service.check_name(name)
        return JSONResponse(model)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    return app


def create_server(service: Service, access: Access) -> uvicorn.Server:
    """Return a server that logs no request. Run it on the socket from `access.listen`."""
    app = create_app(service, access)
    options: Any = {"log_level": "error", "access_log": False, "server_header": False, "proxy_headers": False}
    return uvicorn.Server(
        uvicorn.Config(app, lifespan="off", ws="none", timeout_graceful_shutdown=_GRACE_SECONDS, **options)
    )
