"""A stand-in: a local server with the routes of vLLM 0.35.0 or SGLang 1.0.1, and a real model.

Tests use it to make a server fail on demand. `tests/servers/test_protocol.py` checks that it
behaves like the real servers. Start one with `serving`, or from a command line with
`python -m tests.support.stand_in KIND MODEL --port PORT`.
"""

import argparse
import asyncio
import contextlib
import functools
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

# This is the fork server of `tests.support.ranks`, which has torch and Transformers imported.
FORK_SERVER = multiprocessing.get_context("forkserver")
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


@functools.cache
def _client():
    """Return one shared HTTP client. Each new client would load the certificates for TLS."""
    return httpx.Client(trust_env=False, timeout=60)


def status_from(middleware, path, headers):
    """Return the HTTP status that ASGI middleware gives a request to an app that accepts all."""

    async def accept(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    async def get():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(middleware(accept))) as client:
            return await client.get(f"http://server{path}", headers=dict(headers))

    return asyncio.run(get()).status_code


def serve(kind, folder, port, faults, keys, middleware=None):
    """Run a stand-in on a loopback port until the process is killed. See `serving`."""
    routes = KINDS[kind](Model(Path(folder)), faults, keys)
    generations = itertools.count(1)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            url = urlsplit(self.path)
            status = 200
            name = url.path.strip("/").replace("/", "_")
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            try:
                if middleware and status_from(middleware, url.path, self.headers) == 401:
                    raise Refusal(401, "Unauthorized")
                is_hidden = faults.get("no_dev_mode") and name in Vllm.DEV_ROUTES
                if is_hidden or not hasattr(routes, name):
                    raise Refusal(404, "Not Found")
                routes.authorise(name, self.headers["Authorization"])
                if self.command == "GET" and name.startswith("update_"):
                    raise Refusal(405, "Method Not Allowed")
                if faults.get("quotes_headers") and name != "reset":
                    raise Refusal(502, f"Bad Gateway, for a request with {self.headers}")
                reply = getattr(routes, name)(**body, **dict(parse_qsl(url.query)))
            except Refusal as refusal:
                status = refusal.status
                reply = {"error": {"message": refusal.message}}
            except (TypeError, KeyError, AssertionError) as error:
                status = 400
                reply = {"error": {"message": repr(error)}}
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
    """Run a stand-in in a new process for the duration of the block, and yield its URL.

    Args:
        kind: A key of `KINDS`.
        folder: The folder of the model to serve.
        port: The port to listen on. By default, a free one is chosen.
        keys: The API keys that the server demands, by the name of their variable.
        **faults: The ways in which the server misbehaves, which `Routes` lists.
    """
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    process = FORK_SERVER.Process(target=serve, args=(kind, folder, port, faults, keys or {}))

    def is_up():
        assert process.is_alive()
        with contextlib.suppress(httpx.TransportError):
            return _client().get(f"{url}/health").status_code

    process.start()
    try:
        wait_until(is_up)
        yield url
    finally:
        process.kill()
        process.join()


def plant(url, **faults):
    """Add faults to a running stand-in. `Routes` lists them."""
    _client().post(f"{url}/plant", json=faults).raise_for_status()


def reset(url, keys=KEYS, **faults):
    """Replace a running stand-in's keys and all of its faults, so that tests can share it."""
    body = {"keys": keys, "faults": faults}
    _client().post(f"{url}/reset", json=body).raise_for_status()


def statistics(url):
    """Return what a running stand-in has counted, as `Routes.statistics` describes it."""
    return _client().get(f"{url}/statistics").json()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kind")
    for option in ("--model-path", "--api-key", "--config", "--middleware"):
        parser.add_argument(option)
    parser.add_argument("--port", type=int)
    parser.add_argument("--faults", type=json.loads, default={})
    options, other_words = parser.parse_known_args()
    print("started with", *other_words, flush=True)
    if options.config:
        options.api_key = json.loads(Path(options.config).read_text())["api-key"]
    # As with the real servers, every key but SGLang's key for sampling comes from the environment.
    all_keys = {name: os.environ.get(name) for name in KEYS} | {"SGLANG_API_KEY": options.api_key}
    keys = {name: key for name, key in all_keys.items() if key}
    model = options.model_path or next(word for word in other_words if Path(word).is_dir())
    middleware = options.middleware and pkgutil.resolve_name(options.middleware)
    serve(options.kind, model, options.port, options.faults, keys, middleware)
