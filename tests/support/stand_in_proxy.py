"""A program for `server.command` that starts at once, and forwards its requests to a stand-in.

Starting the stand-in itself from a command line costs seconds of imports. This proxy needs only the
standard library. It takes a server's options and keys, prints what a test looks for in a server's
log, and exits if its stand-in dies.

Usage: stand_in_proxy.py FOLDER URL[,URL...] OPTION...

Each proxy takes the first of the stand-ins at those URLs that no other has claimed in FOLDER.
"""

import contextlib
import http.client
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LOGGED_ROUTES = {"/release_memory_occupation": "sleep", "/resume_memory_occupation": "wake"}
LOGGED_ROUTES |= {"/sleep": "sleep", "/wake_up": "wake"}


def claim_stand_in(folder, urls):
    """Return the host and port of the first stand-in that has no proxy yet."""
    for number, url in enumerate(urls):
        with contextlib.suppress(FileExistsError):
            Path(folder, f"claimed_{number}").mkdir()
            return url.removeprefix("http://")
    raise SystemExit("every stand-in has a proxy already")


def forward(address, method, path, body, headers):
    """Send a request to the stand-in, and return the status and the body of its reply."""
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        try:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read()
        except (OSError, http.client.HTTPException):
            print("the engine has died", flush=True)
            os._exit(1)


def main(folder, urls, *words):
    """Claim a stand-in, give it this server's keys, and forward requests to it until killed."""
    address = claim_stand_in(folder, urls.split(","))
    print("started with", *words, flush=True)
    options = dict(word.split("=", 1) for word in words if "=" in word)
    # As with the real SGLang, the key for sampling counts only if it comes in an option.
    keys = {name: os.environ.get(name) for name in ("VLLM_API_KEY", "SGLANG_ADMIN_API_KEY")}
    if "--config" in words:
        config_file = Path(words[words.index("--config") + 1])
        keys["SGLANG_API_KEY"] = json.loads(config_file.read_text())["api-key"]
    forward(address, "POST", "/set_keys", json.dumps(keys), {})

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = forward(address, self.command, self.path, body, dict(self.headers))
            if event := LOGGED_ROUTES.get(self.path.partition("?")[0]):
                print(event, flush=True)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 512
    ThreadingHTTPServer((options["--host"], int(options["--port"])), Handler).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
