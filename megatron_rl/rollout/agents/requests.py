"""Parse and validate an agent's chat completion request.

Each field of a request is either honoured, ignored because it cannot matter or the run decides it,
or refused by name.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from megatron_rl.data.messages import ChatOptions, Messages

MODEL = "policy"
"""The endpoint serves the policy under this model name."""

# These fields are accepted and ignored. The run's own settings decide the first four, and the
# others have no effect on what a model samples.
_IGNORED_FIELDS = {
    *("temperature", "top_p", "top_k", "seed"),
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("cache_salt", "priority", "request_id"),
}
# These fields are accepted only with the value given here. Any other would change the sampling
# distribution, or ask for a feature that the endpoint lacks.
_NEUTRAL_VALUES = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "min_p": 0,
    "min_tokens": 0,
    "ignore_eos": False,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "top_logprobs": 0,
    "verbosity": "medium",
    "add_generation_prompt": True,
}
# These fields are the API's older way to call tools, which chat templates do not know.
_LEGACY_FIELDS = ("functions", "function_call")
# No chat template reads these fields of an assistant's message.
_UNREAD_MESSAGE_FIELDS = ("audio", "refusal")


class RequestError(Exception):
    """An error that is sent to the agent's client, in the format of OpenAI's API.

    Args:
        message: The explanation for a person.
        param: The name of the request's field that is at fault, if any.
        code: The error code, by which clients recognize errors such as a full context.
        status: The HTTP status.
    """

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class StreamOptions(BaseModel):
    """A request's `stream_options`, which say whether a stream ends with the token counts."""

    include_usage: bool | None = False


class ChatRequest(BaseModel):
    """The body of a `POST /chat/completions` request. Build one with `ChatRequest.parse`.

    The fields have the names and meanings of OpenAI's API, except for `chat_template_kwargs` and
    `continue_final_message`, which are vLLM's additions to it.
    """

    messages: Annotated[Messages, Field(min_length=1)]
    model: str = MODEL
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: str | list[str] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logprobs: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False

    @classmethod
    def parse(cls, body: bytes) -> "ChatRequest":
        """Parse and validate a request's JSON body.

        Raises:
            RequestError: The body is malformed, or asks for something that is not supported. The
                error names the field.
        """
        try:
            given = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the body is not JSON: {error}") from None
        if not isinstance(given, dict):
            raise RequestError("the body must be a JSON object")
        fields = {name: value for name, value in given.items() if value is not None}
        if fields.get("continue_final_message"):
            fields.pop("add_generation_prompt", None)
        for name in sorted(fields.keys() - cls.model_fields.keys() - _IGNORED_FIELDS):
            if fields[name] != _NEUTRAL_VALUES.get(name):
                raise _unsupported(name, fields[name])
        try:
            request = cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            raise RequestError(f"`{name}`: {problem['msg']}", name, "invalid_value") from None
        if request.tool_choice not in ("auto", "none"):
            raise _unsupported("tool_choice", request.tool_choice)
        # A template is a program, which a request must not be able to run in our process.
        if "chat_template" in request.chat_template_kwargs:
            raise RequestError(
                "only the run's config can set `chat_template`", "chat_template_kwargs"
            )
        request._refuse_what_would_be_lost()
        return request

    def _refuse_what_would_be_lost(self) -> None:
        """Refuse the parts of a request that would otherwise be dropped silently."""
        for tool in self.tools:
            if tool.get("type", "function") != "function":
                reason = f"only function tools are supported, not the type `{tool['type']}`"
                raise RequestError(reason, "tools", "unsupported_value")
        for message in self.messages:
            for name in filter(message.get, _UNREAD_MESSAGE_FIELDS):
                reason = f"a message's `{name}` cannot be rendered: use `content`"
                raise RequestError(reason, "messages", "unsupported_value")
        last = self.messages[-1]
        can_continue = last.get("role") == "assistant" and not last.get("tool_calls")
        if self.continue_final_message and not can_continue:
            reason = "`continue_final_message` needs a last message with the assistant's text"
            raise RequestError(reason, "continue_final_message", "invalid_value")

    @property
    def stop_strings(self) -> list[str]:
        """Return the request's stop strings as a list, without empty ones."""
        strings = [self.stop] if isinstance(self.stop, str) else self.stop
        return [string for string in strings if string]

    def chat_options(self, defaults: Mapping[str, Any]) -> ChatOptions:
        """Return the tools and template variables with which this request is rendered.

        Args:
            defaults: The row's template variables, which the request's own override.
        """
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        variables = {**defaults, **effort, **self.chat_template_kwargs}
        return ChatOptions(self.tools or None, variables, self.continue_final_message)

    def token_limit(self, run_limit: int) -> int:
        """Return the largest number of tokens to sample for this request.

        A request can lower `run_limit`, which is `rollout.max_new_tokens`, but cannot raise it.
        """
        return min(self.max_completion_tokens or self.max_tokens or run_limit, run_limit)

    def messages_for(self, has_developer_role: bool) -> Messages:
        """Return the request's messages, each with a `content` field.

        Args:
            has_developer_role: Whether the chat template knows the `developer` role. If it does
                not, such messages get the role `system`.
        """
        adapted = []
        for given in self.messages:
            message = {"content": None} | given
            if message.get("role") == "developer" and not has_developer_role:
                message["role"] = "system"
            adapted.append(message)
        return adapted


def _unsupported(name: str, value: Any) -> RequestError:
    """Build the error for a field, or a value of it, that the endpoint does not support."""
    if name in _LEGACY_FIELDS:
        reason = f"`{name}` is not supported: use `tools` and `tool_choice`, which replaced it"
        return RequestError(reason, name, "unsupported_parameter")
    return RequestError(
        f"`{name}` ({value!r:.60}) is not supported. Calls are trained on, so they are sampled "
        "from the model's own distribution, with the run's temperature: leave it out",
        name,
        "unsupported_parameter",
    )
