"""An OpenAI-compatible HTTP server on loopback, whose verdicts and faults a test decides."""

import asyncio
import contextlib
import inspect
import re
from types import SimpleNamespace

from aiohttp import web

from megatron_rl.runtime.event_loop import EventLoop


def completion(content, finish_reason="stop"):
    """Return the HTTP response that holds one chat completion."""
    message = {"role": "assistant", "content": content}
    return web.json_response({"choices": [{"message": message, "finish_reason": finish_reason}]})


def verdict(request, score):
    """Return the line with a score, in the form that the request's last sentence asks for."""
    return re.findall(r'"(Score \w+: )NUMBER"', request.text)[-1] + str(score)


def by_length(request):
    """Give a tenth of a point for each character of the response."""
    return verdict(request, len(request.response) / 10)


class JudgeServer:
    """A server that answers the check at the start of a run, and passes the rest to `answer`.

    `answer` gets the request, with its `body`, `key`, `text` and `response`. It may be `async`, and
    returns the judge's text or an HTTP response. If `answers_checks` is set, it gets the check too.
    """

    def __init__(self, answer, answers_checks):
        self.answer = answer
        self.answers_checks = answers_checks
        self.checks = []
        self.requests = []
        self.open = 0
        self.most_open = 0

    def options(self, rubric, **options):
        """Return the options of a judge on this server."""
        return {"url": self.url, "model": "grader", "prompt": str(rubric)} | options

    async def handle(self, http):
        """Answer one HTTP request."""
        if http.path != "/v1/chat/completions":
            return web.Response(status=404, text="Not Found")
        body = await http.json()
        text = body["messages"][-1]["content"]
        response = re.search("<response>(.*)</response>", text, re.DOTALL)
        key = http.headers.get("Authorization")
        request = SimpleNamespace(
            http=http, body=body, key=key, text=text, response=response and response[1]
        )
        is_check = "NUMBER" not in text
        (self.checks if is_check else self.requests).append(request)
        if is_check and not self.answers_checks:
            return completion("OK")
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            answer = self.answer(request)
            answer = await answer if inspect.isawaitable(answer) else answer
        finally:
            self.open -= 1
        return completion(answer) if isinstance(answer, str) else answer


@contextlib.contextmanager
def serving(answer=by_length, answers_checks=False):
    """Run a `JudgeServer` on a thread of this process, and yield it."""
    server = JudgeServer(answer, answers_checks)

    async def start():
        handler = web.Server(server.handle, access_log=None, handler_cancellation=True)
        runner = web.ServerRunner(handler, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        server.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        return runner

    with contextlib.closing(EventLoop()) as loop:
        runner = loop.start(start).result()
        try:
            yield server
        finally:
            loop.start(runner.cleanup).result()


async def until(condition):
    """Wait until a condition holds. If it never does, the test's request fails with HTTP 500."""
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)
