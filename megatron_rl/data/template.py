"""A model's chat template: the one renderer of prompts, later turns and text rollouts."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from megatron_rl.data.chat import ROLES, ChatOptions, Messages, for_template
from megatron_rl.data.tool_calls.support import ToolSupport, tool_support_for
from megatron_rl.runtime.errors import UserError, warn_once

# Stands for a message's text, to see what the template makes of it.
_MARK = "MEGATRONRLMARK"
_EXCHANGE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
_USUAL_ROLES = ("system", "user", "assistant")


class ChatTemplate:
    """`variables` are the run's `chat_template_kwargs`, which a row's own overrule."""

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, variables

    def render(self, messages: Messages, options: ChatOptions, origin: str) -> str:
        """Up to where the model writes: in a new turn, or in a last one that is the assistant's."""
        messages = self._prepared(messages, origin)
        text = self._apply(messages, options, origin)
        self._refuse_dropped_messages(messages, text, options, origin)
        self._warn_of_ignored(options, origin)
        for role in {message["role"] for message in messages}.difference(ROLES):
            warn_once(f"a message has the role `{role}`, and not one of {', '.join(ROLES)}", origin)
        return text

    def sanitized_ids(self, messages: Messages, options: ChatOptions, origin: str) -> list[int]:
        """For a tokenizer that takes control tokens within messages as plain text."""
        return self._apply(self._prepared(messages, origin), options, origin, tokenize=True)

    def render_after_response(self, messages: Messages, options: ChatOptions, origin: str) -> str:
        """What closes a response, then these messages, and what opens the next."""
        return self.render([*_EXCHANGE, *messages], options, origin).partition(_MARK)[2]

    def render_last_message(
        self, messages: Messages, options: ChatOptions, origin: str
    ) -> tuple[str, str]:
        """The end of the prompt for the assistant's turn, and what the model had to write."""
        *before, last = messages = self._prepared(messages, origin)
        prompt = self._apply(before, options, origin)
        whole = self._apply(messages, options, origin, is_over=True)
        if not whole.startswith(prompt):
            # Some move a system message as the chat grows. Only what follows the mark matters.
            before[-1] = before[-1] | {"content": _MARK}
            prompt = self._apply(before, options, origin).partition(_MARK)[2]
            whole = self._apply([*before, last], options, origin, is_over=True).partition(_MARK)[2]
            if not (whole and whole.startswith(prompt)):
                raise UserError(
                    f"{origin}: the model's chat template opens a response with {prompt[-60:]!r}, "
                    f"and writes message {len(messages)} as {whole[:80]!r}, so the model could not "
                    "have written it: give it the reasoning that the template expects, or set "
                    "data.chat_template_kwargs"
                )
        return prompt, whole[len(prompt) :]

    def closing(self) -> str:
        """What follows the text of an assistant's last message. Nothing, with no template."""
        return self._probe(_EXCHANGE).partition(_MARK)[2]

    def tool_support(self, options: ChatOptions) -> ToolSupport:
        """Return how the template that renders with these options shows tools and writes calls."""
        return tool_support_for(self._tokenizer, {**self._variables, **options.variables})

    def mentions(self, word: str) -> bool:
        """Whether its code has that variable or role."""
        return word in self._words

    def _prepared(self, messages: Messages, origin: str) -> Messages:
        return [for_template(message, self._reads_parts, origin) for message in messages]

    def _apply(
        self,
        messages: Messages,
        options: ChatOptions,
        origin: str,
        tokenize: bool = False,
        is_over: bool = False,
    ) -> Any:
        is_open = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        continues = is_open and options.may_continue and not is_over
        variables = {**self._variables, **options.variables}
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=options.tools,
                add_generation_prompt=not (continues or is_over),
                continue_final_message=continues,
                tokenize=tokenize,
                return_dict=False,
                **{name: _flag_or_same(value) for name, value in variables.items()},
            )
        except Exception as error:  # a template can raise whatever Python can
            raise UserError(f"{origin}: the model's chat template failed: {error}") from error

    @cached_property
    def _reads_parts(self) -> bool:
        parts, plain = (
            self._probe([{"role": "user", "content": content}])
            for content in ([{"type": "text", "text": _MARK}], _MARK)
        )
        return parts == plain

    @cached_property
    def _source(self) -> str:
        """Its code, of all its variants if it has several."""
        return str(self._variables.get("chat_template") or self._tokenizer.chat_template)

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", re.sub(r"</?\w+>", "", self._source)))

    def _probe(self, messages: Messages, tools: list[dict[str, Any]] | None = None) -> str:
        chosen = self._variables.get("chat_template")
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=chosen, tokenize=False
            )
        except Exception:
            return ""

    def _refuse_dropped_messages(
        self, messages: Messages, text: str, options: ChatOptions, origin: str
    ) -> None:
        """Many templates pass over a role that they do not know.

        Llama 3's leaves out what the model says beside a tool call, which is no mistake.
        """
        marks = {
            index: f"{_MARK}{index}{_MARK}"
            for index, message in enumerate(messages)
            if isinstance(message["content"], str)
            and "tool_calls" not in message
            and not (message["role"] in _USUAL_ROLES and message["content"].strip() in text)
        }
        if not marks:
            return
        marked = [
            message | {"content": marks[index]} if index in marks else message
            for index, message in enumerate(messages)
        ]
        marked_text = self._apply(marked, options, origin)
        for index, mark in marks.items():
            if mark not in marked_text:
                role, content = messages[index]["role"], messages[index]["content"]
                raise UserError(
                    f"{origin}: the model's chat template leaves out the `{role}` message "
                    f"{content!r:.60}, so the model would never see it"
                )

    def _warn_of_ignored(self, options: ChatOptions, origin: str) -> None:
        names = [*self._variables, *options.variables, *["tools"] * bool(options.tools)]
        for name in names:
            if not self.mentions(name) and name != "chat_template":
                warn_once(f"the model's chat template does not use `{name}`", origin)


def _flag_or_same(value: Any) -> Any:
    """Templates test `enable_thinking is false`, which the word "false" is not."""
    return {"true": True, "false": False}.get(value.lower(), value) if type(value) is str else value
