"""Run one Jinja chat template, with each message in the form that this template reads."""

import itertools
import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

from megatron_rl.data.left_out import Unusable
from megatron_rl.data.messages import TOOL_ROLES, ChatOptions, Messages, for_template

MARK = "MEGATRONRLMARK"
"""Stands for a message's text, to see what a template makes of it."""
QUESTION = {"role": "user", "content": "?"}
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string", "description": ""}},
        },
    },
}

Ending = Literal["new turn", "open turn", "closed turn"]
"""How a rendering ends: with the generation prompt, inside the last message, or after it."""


class _CallForm(NamedTuple):
    """What a template needs before it writes a tool call properly."""

    flat: bool
    """Whether it reads a call's `name` and `arguments` from the call, and not its `function`."""
    arguments_as_text: bool
    null_content: bool

    def of(self, message: dict[str, Any]) -> dict[str, Any]:
        """Give this form to a prepared message, whose arguments already have theirs."""
        if "tool_calls" not in message:
            return message
        if self.flat:
            message = message | {"tool_calls": list(map(_flattened, message["tool_calls"]))}
        content = message["content"]
        is_only_calls = isinstance(content, str) and not content.strip()
        return message | {"content": None} if self.null_content and is_only_calls else message


_CALL_FORMS = [_CallForm(*choices) for choices in itertools.product((False, True), repeat=3)]


def calling_message(name: str = "probe", count: int = 1) -> dict[str, Any]:
    """Return an assistant's message with `count` calls, whose only argument is `MARK`."""
    function = {"name": name, "arguments": {"text": MARK}}
    calls = [
        {"id": f"call{number:05}", "type": "function", "function": function}
        for number in range(1, count + 1)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result_message(content: Any) -> dict[str, Any]:
    """Return the tool's answer to `calling_message()`."""
    return {"role": "tool", "name": "probe", "tool_call_id": "call00001", "content": content}


class Renderer:
    """One template's source, with the run's variables, which a row's own overrule.

    Templates disagree on the form of content and of calls. Each form is found by rendering a
    small conversation, and not from a list of models.
    """

    def __init__(self, tokenizer: Any, source: str, variables: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self.source = source
        self._variables = variables

    def prepare(self, messages: Messages, origin: str) -> Messages:
        """Check the messages, and convert them to the form that the template reads."""
        prepared = []
        for given in messages:
            as_text = bool(given.get("tool_calls") or given.get("function_call"))
            as_text = as_text and self._call_form.arguments_as_text
            message = for_template(given, self._reads_parts, origin, as_text)
            is_result = message["role"] in TOOL_ROLES
            if is_result and not isinstance(message["content"], str) and not self._reads_objects:
                message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
            prepared.append(message)
        return prepared

    def apply(
        self,
        messages: Messages,
        options: ChatOptions,
        ending: Ending,
        origin: str,
        tokenize: bool = False,
    ) -> Any:
        """Render prepared messages as text or, with `tokenize`, as Transformers' ids."""
        if any("tool_calls" in message for message in messages):
            messages = list(map(self._call_form.of, messages))
        try:
            return self._run(messages, options, ending, tokenize)
        except Exception as error:  # a template can raise whatever Python can
            raise Unusable.because(
                "the model's chat template failed", origin, str(error)
            ) from error

    def probe(self, messages: Messages, ending: Ending = "closed turn", tools: bool = False) -> str:
        """Render a conversation of our own. The result is empty if the template refuses it."""
        options = ChatOptions([PROBE_TOOL] if tools else None)
        try:
            return self.apply(self.prepare(messages, ""), options, ending, "")
        except Unusable:
            return ""

    @property
    def text_boundaries(self) -> list[str]:
        """The tokenizer's BOS and EOS, which templates get as variables."""
        tokens = self._tokenizer.bos_token, self._tokenizer.eos_token
        return [token for token in tokens if token]

    @cached_property
    def writes_names(self) -> bool:
        """Whether the template shows the `name` of a message's author."""
        return MARK in self._try([QUESTION | {"name": MARK}])

    def mentions(self, word: str) -> bool:
        """Say whether the template's code has that variable, field or role."""
        return word in self._words

    def _run(
        self, messages: Messages, options: ChatOptions, ending: Ending, tokenize: bool = False
    ) -> Any:
        arguments = {**self._variables, **options.variables, "chat_template": self.source}
        settings = {
            "tools": options.tools,
            "add_generation_prompt": ending == "new turn",
            "continue_final_message": ending == "open turn",
        }
        if tokenize or all(message["content"] is not None for message in messages):
            return self._tokenizer.apply_chat_template(
                messages, tokenize=tokenize, return_dict=False, **settings, **arguments
            )
        # `apply_chat_template` deletes null fields, so `content is none` would never be true.
        from transformers.utils.chat_template_utils import render_jinja_template

        arguments = self._tokenizer.special_tokens_map | arguments
        (text,), _ = render_jinja_template([messages], **settings, **arguments)
        return text

    def _try(self, messages: Messages) -> str:
        """Render the messages exactly as they are. The result is empty if that fails."""
        try:
            return self._run(messages, ChatOptions(), "closed turn")
        except Exception:
            return ""

    @cached_property
    def _reads_parts(self) -> bool:
        parts = self._try([{"role": "user", "content": [{"type": "text", "text": MARK}]}])
        return parts == self._try([{"role": "user", "content": MARK}])

    @cached_property
    def _reads_objects(self) -> bool:
        """Whether a tool's result may be a JSON object. Qwen3 writes nothing for one."""
        call = for_template(calling_message("f"), False, "", self._call_form.arguments_as_text)
        result = result_message({"a": "RESULT" + MARK})
        return "RESULT" + MARK in self._try([QUESTION, self._call_form.of(call), result])

    @cached_property
    def _call_form(self) -> _CallForm:
        for form in _CALL_FORMS:
            call = for_template(calling_message(), False, "", form.arguments_as_text)
            text = self._try([QUESTION, form.of(call)])
            # A template that expects JSON text may print an object as Python does.
            if MARK in text and str({"text": MARK}) not in text:
                return form
        return _CALL_FORMS[0]

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", re.sub(r"</?\w+>", "", self.source)))


def _flattened(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    return call | function if isinstance(function, dict) else call
