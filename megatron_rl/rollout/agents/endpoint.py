"""The HTTP server that agents call. Each open episode has a secret path on it."""

import contextlib
import resource
import secrets
import socket
from collections.abc import AsyncIterator, Iterator

from aiohttp import web
from aiohttp.typedefs import Handler

from megatron_rl.rollout.agents.calls import Calls
from megatron_rl.rollout.agents.requests import MODEL, ChatRequest, Refusal
from megatron_rl.runtime.errors import UserError

LARGEST_BODY = 2**27
# A step's agents all connect at once. One that finds the queue full waits a second to try again.
BACKLOG = 4096


def prepare_to_serve(host: str) -> None:
    """Before the agents' process starts, and before any model loads."""
    _listen_on(host).close()
    # Each agent takes a socket at either end, and the usual limit is 1,024 open files.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS has a lower one than it tells
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def _listen_on(host: str) -> socket.socket:
    """On a free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, 0), family=family, backlog=BACKLOG)
    except OSError as error:
        raise UserError(f"rollout.agent_host: cannot listen on {host}: {error}") from error


class Endpoint:
    """Use `serving`."""

    def __init__(self, host: str, port: int) -> None:
        host = socket.gethostname() if host in ("0.0.0.0", "::", "") else host
        self._root = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._episodes: dict[str, Calls] = {}

    @classmethod
    @contextlib.asynccontextmanager
    async def serving(cls, host: str) -> AsyncIterator["Endpoint"]:
        with _listen_on(host) as listener:
            endpoint = cls(host, listener.getsockname()[1])
            app = web.Application(client_max_size=LARGEST_BODY, middlewares=[_errors_as_json])
            app.router.add_post("/{secret}/v1/chat/completions", endpoint._complete)
            app.router.add_get("/{secret}/v1/models", endpoint._list_models)
            app.router.add_get(f"/{{secret}}/v1/models/{MODEL}", endpoint._describe_model)
            # A handler ends when its client leaves. An access log would hold the secrets.
            runner = web.AppRunner(
                app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1
            )
            await runner.setup()
            try:
                await web.SockSite(runner, listener, backlog=BACKLOG).start()
                yield endpoint
            finally:
                await runner.cleanup()

    @contextlib.contextmanager
    def base_url_for(self, calls: Calls) -> Iterator[str]:
        """Valid until the episode ends."""
        secret = secrets.token_urlsafe(24)
        self._episodes[secret] = calls
        try:
            yield f"{self._root}/{secret}/v1"
        finally:
            del self._episodes[secret]
            calls.cancel()

    async def _complete(self, request: web.Request) -> web.Response:
        self._calls_of(request)  # before a stranger's body is read
        body = await request.read()
        chat = ChatRequest.read(body)
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # OpenAI's SDKs
        key = request.headers.get("idempotency-key", "")
        response = await self._calls_of(request).answer(
            chat, key.encode(errors="replace") + body, is_retry or bool(key)
        )
        if not chat.stream:
            return web.json_response(response.whole())
        events = response.events(bool(chat.stream_options.include_usage))
        return web.Response(text=events, content_type="text/event-stream")

    async def _list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model(request)]})

    async def _describe_model(self, request: web.Request) -> web.Response:
        return web.json_response(self._model(request))

    def _model(self, request: web.Request) -> dict[str, object]:
        owner = {"id": MODEL, "object": "model", "created": 0, "owned_by": "megatron_rl"}
        return owner | {"max_model_len": self._calls_of(request).policy.context}

    def _calls_of(self, request: web.Request) -> Calls:
        calls = self._episodes.get(request.match_info["secret"])
        if calls is None:
            raise Refusal(
                "no open episode has this URL: each has its own `base_url`, so a client must "
                "not be kept from one to the next",
                code="episode_not_found",
                status=404,
            )
        return calls


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as error:
        refusal = error
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        refusal = Refusal(
            "only POST chat/completions and GET models are served. With the OpenAI Agents SDK, "
            "use OpenAIChatCompletionsModel",
            code="unknown_url",
            status=error.status,
        )
    except web.HTTPRequestEntityTooLarge as error:
        refusal = Refusal(f"the body has over {LARGEST_BODY:,} bytes", status=error.status)
    return web.json_response(refusal.body, status=refusal.status)
