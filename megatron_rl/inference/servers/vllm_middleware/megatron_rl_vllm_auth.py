"""Make a vLLM server ask for its API key on every route except /health.

vLLM itself checks the key only on its inference routes, and leaves open those that replace the
weights. The server imports this file in its own environment, where megatron_rl may not be
installed, so it must use nothing but the standard library.
"""

import os
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]


class RequireApiKey:
    """ASGI middleware that answers 401 unless a request carries the key in VLLM_API_KEY.

    Only /health is open to all. If the variable is not set, every other request is refused.

    Args:
        app: The ASGI application to protect.
    """

    def __init__(self, app: App) -> None:
        self._app = app
        self._key = os.environ.get("VLLM_API_KEY", "").strip().encode()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._has_key(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b'{"error": "Unauthorized"}'})

    def _has_key(self, scope: Message) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        is_given = bool(key) and scheme.lower() == b"bearer"
        return is_given and secrets.compare_digest(key, self._key)
