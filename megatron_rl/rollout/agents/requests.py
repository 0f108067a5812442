"""A request for a chat completion: what we honour, what we overrule, and what we refuse."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from megatron_rl.data.messages import ChatOptions, Messages

MODEL = "policy"
"""The name under which the weights in training are served."""

# The run's own settings decide the first four. The others do not reach the model.
_PASSED_OVER = {
    *("temperature", "top_p", "top_k", "seed"),
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("cache_salt", "priority", "request_id"),
}
# With any other value these would change the distribution, or ask for what we do not have.
_NEUTRAL = {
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
# The protocol's older way to call tools, which chat templates do not know.
_LEGACY_FIELDS = ("functions", "function_call")
# No chat template reads these fields of an assistant's message.
_UNREAD_MESSAGE_FIELDS = ("audio", "refusal")


class Refusal(Exception):
    """An error as the protocol has it. Clients go by its status and its code."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class StreamOptions(BaseModel):
    """Whether a streamed reply ends with an event that counts its tokens."""

    include_usage: bool | None = False


class ChatRequest(BaseModel):
    """Use `read`. The names are the protocol's, and vLLM's where it adds to that."""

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
    def read(cls, body: bytes) -> "ChatRequest":
        """Or raise a `Refusal` that names the field."""
        try:
            given = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"the body is not JSON: {error}") from None
        if not isinstance(given, dict):
            raise Refusal("the body must be a JSON object")
        fields = {name: value for name, value in given.items() if value is not None}
        if fields.get("continue_final_message"):
            fields.pop("add_generation_prompt", None)
        for name in sorted(fields.keys() - cls.model_fields.keys() - _PASSED_OVER):
            if fields[name] != _NEUTRAL.get(name):
                raise _unsupported(name, fields[name])
        try:
            request = cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            raise Refusal(f"`{name}`: {problem['msg']}", name, "invalid_value") from None
        if request.tool_choice not in ("auto", "none"):
            raise _unsupported("tool_choice", request.tool_choice)
        if "chat_template" in request.chat_template_kwargs:  # a template is a program
            raise Refusal("only the run's config can set `chat_template`", "chat_template_kwargs")
        request._refuse_what_would_be_lost()
        return request

    def _refuse_what_would_be_lost(self) -> None:
        """Refuse the parts of a request that would otherwise be dropped without a word."""
        for tool in self.tools:
            if tool.get("type", "function") != "function":
                reason = f"only function tools are supported, not the type `{tool['type']}`"
                raise Refusal(reason, "tools", "unsupported_value")
        for message in self.messages:
            for name in filter(message.get, _UNREAD_MESSAGE_FIELDS):
                reason = f"a message's `{name}` cannot be rendered: use `content`"
                raise Refusal(reason, "messages", "unsupported_value")
        last = self.messages[-1]
        can_continue = last.get("role") == "assistant" and not last.get("tool_calls")
        if self.continue_final_message and not can_continue:
            reason = "`continue_final_message` needs a last message with the assistant's text"
            raise Refusal(reason, "continue_final_message", "invalid_value")

    @property
    def stop_strings(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    def options_over(self, defaults: Mapping[str, Any]) -> ChatOptions:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        variables = {**defaults, **effort, **self.chat_template_kwargs}
        return ChatOptions(self.tools or None, variables, self.continue_final_message)

    def budget(self, most: int) -> int:
        """A request can shorten the run's limit on new tokens, and never lengthen it."""
        return min(self.max_completion_tokens or self.max_tokens or most, most)

    def messages_for(self, has_developer_role: bool) -> Messages:
        """Return the messages, with `system` for a `developer` role that the template lacks."""
        adapted = []
        for given in self.messages:
            message = {"content": None} | given
            if message.get("role") == "developer" and not has_developer_role:
                message["role"] = "system"
            adapted.append(message)
        return adapted


def _unsupported(name: str, value: Any) -> Refusal:
    if name in _LEGACY_FIELDS:
        reason = f"`{name}` is not supported: use `tools` and `tool_choice`, which replaced it"
        return Refusal(reason, name, "unsupported_parameter")
    return Refusal(
        f"`{name}` ({value!r:.60}) is not supported. Calls are trained on, so they are sampled "
        "from the model's own distribution, with the run's temperature: leave it out",
        name,
        "unsupported_parameter",
    )
