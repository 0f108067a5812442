"""Serve the OpenAI-compatible HTTP API through which agents call the model.

Each open episode has a secret path on the server, which tells its calls from those of others.
"""

import contextlib
import resource
import secrets
import socket
from collections.abc import AsyncIterator, Iterator

from aiohttp import web
from aiohttp.typedefs import Handler

from megatron_rl.rollout.agents.calls import Calls
from megatron_rl.rollout.agents.requests import MODEL, ChatRequest, RequestError
from megatron_rl.runtime.errors import UserError

MAX_BODY_BYTES = 2**27
# The connection queue is long because a step's agents all connect at once, and a client that finds
# it full waits a second before it tries again.
BACKLOG = 4096


def prepare_to_serve(host: str) -> None:
    """Check that the run can listen on `host`, and raise this process's limit on open files.

    Call this before any model loads, so that a bad address fails early, and before the agents'
    processes start, so that they inherit the limit.

    Raises:
        UserError: The address cannot be listened on.
    """
    _listen_on(host).close()
    # Each agent needs a socket at both ends, and the usual soft limit is only 1,024 open files.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses the hard limit that it reports.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _listen_on(host: str) -> socket.socket:
    """Return a socket that listens on a free port of `host`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, 0), family=family, backlog=BACKLOG)
    except OSError as error:
        raise UserError(f"rollout.agent_host: cannot listen on {host}: {error}") from error


class Endpoint:
    """The HTTP server that answers agents' model calls. Start one with `Endpoint.serving`.

    Args:
        host: The address that the server listens on. For a wildcard address, URLs name this
            machine's host name.
        port: The port that the server listens on.
    """

    def __init__(self, host: str, port: int) -> None:
        host = socket.gethostname() if host in ("0.0.0.0", "::", "") else host
        self._root = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._episodes: dict[str, Calls] = {}

    @classmethod
    @contextlib.asynccontextmanager
    async def serving(cls, host: str) -> AsyncIterator["Endpoint"]:
        """Run an endpoint on a free port of `host` for the duration of an `async with` block."""
        with _listen_on(host) as listener:
            endpoint = cls(host, listener.getsockname()[1])
            app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors_as_json])
            app.router.add_post("/{secret}/v1/chat/completions", endpoint._complete)
            app.router.add_get("/{secret}/v1/models", endpoint._list_models)
            app.router.add_get(f"/{{secret}}/v1/models/{MODEL}", endpoint._describe_model)
            # A handler is cancelled when its client disconnects. There is no access log, since it
            # would contain the episodes' secret paths.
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
        """Give an episode a secret `base_url` for the duration of a `with` block.

        When the block ends, the URL stops working and unfinished calls are cancelled.

        Args:
            calls: The object that answers and records the episode's model calls.
        """
        secret = secrets.token_urlsafe(24)
        self._episodes[secret] = calls
        try:
            yield f"{self._root}/{secret}/v1"
        finally:
            del self._episodes[secret]
            calls.cancel()

    async def _complete(self, request: web.Request) -> web.Response:
        """Answer `POST /chat/completions`."""
        # An unknown URL is refused before its body, which may be huge, is read.
        self._calls_of(request)
        body = await request.read()
        chat = ChatRequest.parse(body)
        # OpenAI's SDKs count their retries in this header.
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        key = request.headers.get("idempotency-key", "")
        response = await self._calls_of(request).answer(
            chat, key.encode(errors="replace") + body, is_retry or bool(key)
        )
        if not chat.stream:
            return web.json_response(response.as_json())
        events = response.as_events(bool(chat.stream_options.include_usage))
        return web.Response(text=events, content_type="text/event-stream")

    async def _list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model(request)]})

    async def _describe_model(self, request: web.Request) -> web.Response:
        return web.json_response(self._model(request))

    def _model(self, request: web.Request) -> dict[str, object]:
        description = {"id": MODEL, "object": "model", "created": 0, "owned_by": "megatron_rl"}
        return description | {"max_model_len": self._calls_of(request).policy.context}

    def _calls_of(self, request: web.Request) -> Calls:
        """Return the episode that a request's secret path belongs to, or raise a 404 error."""
        calls = self._episodes.get(request.match_info["secret"])
        if calls is None:
            raise RequestError(
                "no open episode has this URL. Each episode has its own `base_url`, so create a "
                "new client for each episode",
                code="episode_not_found",
                status=404,
            )
        return calls


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Turn a refused request into a JSON error response, in the format of OpenAI's API."""
    try:
        return await handler(request)
    except RequestError as error:
        problem = error
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        problem = RequestError(
            "only POST chat/completions and GET models are served. With the OpenAI Agents SDK, "
            "use OpenAIChatCompletionsModel",
            code="unknown_url",
            status=error.status,
        )
    except web.HTTPRequestEntityTooLarge as error:
        problem = RequestError(f"the body has over {MAX_BODY_BYTES:,} bytes", status=error.status)
    return web.json_response(problem.body, status=problem.status)
