"""A local server with the routes of vLLM 0.35.0 or SGLang 1.0.1, and a real model behind them.

It is for playing faults, and `tests/servers` holds it to the same tests as the real ones.
Run as `python -m tests.support.stand_in KIND MODEL --port PORT`, or use `serving`.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import pkgutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import httpx

from megatron_rl.parallel.cpu_tuning import tuned_for_cpu
from tests.support.commands import wait_until
from tests.support.ports import free_port
from tests.support.stand_in_model import Model, Refusal
from tests.support.stand_in_sglang import Sglang
from tests.support.stand_in_teachers import SglangTeacher, VllmTeacher
from tests.support.stand_in_vllm import Vllm

KINDS = {
    "vllm": Vllm,
    "sglang": Sglang,
    "vllm teacher": VllmTeacher,
    "sglang teacher": SglangTeacher,
}
KEYS = {
    "VLLM_API_KEY": "plain-secret-of-vllm",
    "SGLANG_API_KEY": "plain-secret-of-sglang",
    "SGLANG_ADMIN_API_KEY": "admin-secret-of-sglang",
}


def status_from(middleware, path, headers):
    """Pass a request through ASGI middleware, to an application that accepts everything."""

    async def accept(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(middleware(accept))) as client:
            return await client.get(f"http://server{path}", headers=dict(headers))

    return asyncio.run(ask()).status_code


def serve(kind, folder, port, faults, keys, middleware=None):
    routes = KINDS[kind](Model(Path(folder)), faults, keys)
    generations = itertools.count(1)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            url, status = urlsplit(self.path), 200
            name = url.path.strip("/").replace("/", "_")
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            try:
                if middleware and status_from(middleware, url.path, self.headers) == 401:
                    raise Refusal(401, "Unauthorized")
                if not hasattr(routes, name) or (
                    faults.get("no_dev_mode") and name in Vllm.DEV_ROUTES
                ):
                    raise Refusal(404, "Not Found")
                routes.authorise(name, self.headers["Authorization"])
                if self.command == "GET" and name.startswith("update_"):
                    raise Refusal(405, "Method Not Allowed")
                if faults.get("quotes_headers"):
                    raise Refusal(502, f"Bad Gateway, for a request with {self.headers}")
                reply = getattr(routes, name)(**body, **dict(parse_qsl(url.query)))
            except Refusal as refusal:
                status, reply = refusal.status, {"error": {"message": refusal.message}}
            except (TypeError, KeyError, AssertionError) as error:
                status, reply = 400, {"error": {"message": repr(error)}}
            text = json.dumps(reply)
            if name in ("generate", "v1_completions") and next(generations) == faults.get("cut_at"):
                text = text[:20]
            with contextlib.suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(text.encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 512
    with tuned_for_cpu():
        ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


@contextlib.contextmanager
def serving(kind, folder, port=None, keys=None, **faults):
    """Gives the server's URL."""
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    process = multiprocessing.get_context("forkserver").Process(
        target=serve, args=(kind, folder, port, faults, keys or {})
    )

    def is_up():
        assert process.is_alive()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).status_code

    process.start()
    try:
        wait_until(is_up)
        yield url
    finally:
        process.kill()
        process.join()


def plant(url, **faults):
    httpx.post(f"{url}/plant", json=faults, trust_env=False).raise_for_status()


def statistics(url):
    return httpx.get(f"{url}/statistics", trust_env=False).json()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kind")
    for option in ("--model-path", "--api-key", "--config", "--middleware"):
        parser.add_argument(option)
    parser.add_argument("--port", type=int)
    parser.add_argument("--faults", type=json.loads, default={})
    options, others = parser.parse_known_args()
    print("started with", *others, flush=True)
    if options.config:
        options.api_key = json.loads(Path(options.config).read_text())["api-key"]
    # As with the real ones, only SGLang's plain key cannot come from the environment.
    given = {name: os.environ.get(name) for name in KEYS} | {"SGLANG_API_KEY": options.api_key}
    keys = {name: key for name, key in given.items() if key}
    model = options.model_path or next(word for word in others if Path(word).is_dir())
    middleware = options.middleware and pkgutil.resolve_name(options.middleware)
    serve(options.kind, model, options.port, options.faults, keys, middleware)
