"""A model's chat template: the one renderer of prompts, later turns, text rollouts and SFT rows."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from megatron_rl.chat.missing_parts import ArrivalCheck, Loss
from megatron_rl.chat.renderer import MARK, PROBE_TOOL, QUESTION, Ending, Renderer
from megatron_rl.chat.targets import Target, TargetWriter
from megatron_rl.chat.tool_calls.support import ToolSupport, tool_support_for
from megatron_rl.chat.turn_tokens import TurnTokens, control_tokens
from megatron_rl.data.left_out import Unusable
from megatron_rl.data.messages import (
    LOSS_FLAGS,
    REASONING_FIELDS,
    ROLES,
    TOOL_ROLES,
    ChatOptions,
    Messages,
    flag_or_same,
    is_trained,
)
from megatron_rl.runtime.errors import UserError, warn_once

_EXCHANGE = [QUESTION, {"role": "assistant", "content": MARK}]
_KNOWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", *REASONING_FIELDS, *LOSS_FLAGS}
_MOST_VARIANTS_KEPT = 64


class _Variant(NamedTuple):
    """One of the templates in use: the model's default, its `tool_use` one, or a row's own."""

    renderer: Renderer
    turns: TurnTokens
    check: ArrivalCheck


class ChatTemplate:
    """Renders chats as text for `Tokenizer`, and checks that the template left nothing out.

    Turn tokens that a message spells are escaped in that text: see `turn_tokens.py`.

    Args:
        tokenizer: A tokenizer of Transformers.
        variables: The run's `chat_template_kwargs`, which a row's own overrule.
        stops: The tokens that the tokenizer and the model's config list as EOS.
    """

    def __init__(
        self, tokenizer: Any, variables: Mapping[str, Any], stops: Sequence[str] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._variables = {name: flag_or_same(value) for name, value in variables.items()}
        self._stops = stops
        self._variants: dict[str, _Variant] = {}

    def render(self, messages: Messages, options: ChatOptions, origin: str) -> str:
        """Render a prompt. It ends in a new turn, or inside a last message of the assistant's."""
        variant, messages, options = self._prepare(messages, options, origin)
        ending = _ending_of(messages, options)
        text = variant.renderer.apply(messages, options, ending, origin)
        for loss in variant.check.lost_from_prompt(messages, options, ending, text, origin):
            _report_loss(loss, messages, options, origin)
        return text

    def sanitized_ids(self, messages: Messages, options: ChatOptions, origin: str) -> list[int]:
        """Have Transformers encode a prompt, if the tokenizer sets `sanitize_control_tokens`."""
        renderer = self._variant(options, origin).renderer
        messages = renderer.prepare(messages, origin)
        options = _with_flags(options)
        return renderer.apply(messages, options, _ending_of(messages, options), origin, True)

    def render_after_response(self, messages: Messages, options: ChatOptions, origin: str) -> str:
        """Render what closes a response, then these messages, and what opens the next response."""
        return self.render([*_EXCHANGE, *messages], options, origin).partition(MARK)[2]

    def render_target(
        self, messages: Messages, next_role: str | None, options: ChatOptions, origin: str
    ) -> Target:
        """Render what the model must write for the last message, which is the assistant's."""
        variant, messages, options = self._prepare(messages, options, origin)
        return TargetWriter(*variant, options, origin).write(messages, next_role)

    def turn_tokens(self, options: ChatOptions, origin: str) -> TurnTokens:
        """Return the turn tokens of the template that renders with these options."""
        return self._variant(options, origin).turns

    @cached_property
    def own_turn_tokens(self) -> list[TurnTokens]:
        """Return the turn tokens of the run's template, for chats without tools and with them.

        The list is empty if the model has no chat template.
        """
        chosen = self._variables.get("chat_template")
        found = []
        for tools in (None, [PROBE_TOOL]):
            try:
                source = self._tokenizer.get_chat_template(chosen, tools)
            except (ValueError, AttributeError):
                continue
            found.append(self._load(source).turns)
        return found

    @cached_property
    def ends(self) -> list[str]:
        """The tokens with which the run's template ends the model's turns."""
        return [token for turns in self.own_turn_tokens for token in turns.ends]

    def tool_support(self, options: ChatOptions) -> ToolSupport:
        """Return how the template that renders with these options shows tools and writes calls."""
        return tool_support_for(self._tokenizer, {**self._variables, **options.variables})

    def with_source(self, source: str) -> "ChatTemplate":
        """Return a template with other code, and the same variables."""
        variables = self._variables | {"chat_template": source}
        return ChatTemplate(self._tokenizer, variables, self._stops)

    def _prepare(
        self, messages: Messages, options: ChatOptions, origin: str
    ) -> tuple[_Variant, Messages, ChatOptions]:
        """Choose the template, and convert and escape everything that the row gives it."""
        variant = self._variant(options, origin)
        escape = variant.turns.escape
        messages = variant.renderer.prepare(messages, origin)
        self._warn_of_ignored(variant.renderer, messages, options, origin)
        messages = [
            escape(message, options.sampled if message["role"] == "assistant" else ())
            for message in messages
        ]
        # A variable such as `eos_token` is meant to hold a token.
        variables = {
            name: value if name.endswith(("_token", "chat_template")) else escape(value)
            for name, value in _with_flags(options).variables.items()
        }
        return variant, messages, options._replace(tools=escape(options.tools), variables=variables)

    def _variant(self, options: ChatOptions, origin: str) -> _Variant:
        chosen = options.variables.get("chat_template") or self._variables.get("chat_template")
        if not (chosen or getattr(self._tokenizer, "chat_template", None)):
            raise Unusable.because(
                "the model has no chat template",
                origin,
                "give one in data.chat_template_kwargs.chat_template, or write prompts as strings",
            )
        try:
            source = self._tokenizer.get_chat_template(chosen, options.tools)
        except Exception as error:  # the row's choice is not text, or no template is the default
            raise UserError(f"{origin}: the model's chat template failed: {error}") from error
        variant = self._load(str(source))
        for token in variant.turns.ends:
            if token not in self.ends and token not in self._stops:
                raise Unusable.because(
                    f"the row's own chat template ends a turn with {token}, at which the model "
                    "does not stop",
                    origin,
                    "give the template in data.chat_template_kwargs",
                )
        return variant

    def _load(self, source: str) -> _Variant:
        if source not in self._variants:
            if len(self._variants) >= _MOST_VARIANTS_KEPT:
                self._variants.clear()
            renderer = Renderer(self._tokenizer, source, self._variables)
            turns = TurnTokens(renderer, self._control_tokens, self._stops)
            self._variants[source] = _Variant(renderer, turns, ArrivalCheck(renderer))
        return self._variants[source]

    @cached_property
    def _control_tokens(self) -> dict[str, int]:
        return control_tokens(self._tokenizer)

    def _warn_of_ignored(
        self, renderer: Renderer, messages: Messages, options: ChatOptions, origin: str
    ) -> None:
        for name in [*self._variables, *options.variables]:
            if not renderer.mentions(name) and name != "chat_template":
                warn_once(f"the model's chat template does not use `{name}`", origin)
        for role in {message["role"] for message in messages}.difference(ROLES):
            warn_once(f"a message has the role `{role}`, and not one of {', '.join(ROLES)}", origin)
        fields = {
            name
            for message in messages
            for name, value in message.items()
            if name not in _KNOWN_FIELDS
            and value not in ("", [], {})
            and not (name == "name" and message["role"] in TOOL_ROLES)
        }
        # Agents' clients add many fields of their own, so outside SFT only `name` is reported.
        for name in fields if options.is_example else fields & {"name"}:
            if not (renderer.writes_names if name == "name" else renderer.mentions(name)):
                warn_once(f"the model's chat template does not use a message's `{name}`", origin)


def _ending_of(messages: Messages, options: ChatOptions) -> Ending:
    is_open = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    return "open turn" if is_open and options.may_continue else "new turn"


def _report_loss(loss: Loss, messages: Messages, options: ChatOptions, origin: str) -> None:
    """Refuse a prompt that lacks a message, or an SFT row that lacks anything. Otherwise warn.

    Templates drop earlier turns' reasoning on purpose, and some count the text beside a call as
    reasoning. The model does not see it at inference either.
    """
    part = loss.part
    message = messages[part.message] if part.message is not None else {}
    if part.kind == "reasoning":
        return
    if part.kind == "text beside a call" and (
        not options.is_example or is_trained(message, origin)
    ):
        return
    verb = "leaves out" if loss.is_whole else "changes or cuts"
    if part.kind == "message":
        problem = f"the model's chat template {verb} the `{message['role']}` message"
        if loss.is_whole or options.is_example:
            raise Unusable.because(problem, origin, part.quote())
    elif part.kind == "tool" and loss.is_whole:
        problem = "the model's chat template does not use `tools`"
    else:
        problem = f"the model's chat template {verb} a {part.kind}"
    if options.is_example:
        advice = ". Describe the tools in a message, and remove `tools`" * (part.kind == "tool")
        raise Unusable.because(problem, origin, part.quote() + advice)
    warn_once(problem, origin)


def _with_flags(options: ChatOptions) -> ChatOptions:
    variables = {name: flag_or_same(value) for name, value in options.variables.items()}
    return options._replace(variables=variables)
