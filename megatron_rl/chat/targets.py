"""Find the text that a model must write after its prompt to produce an assistant's message."""

import re
from typing import Any, NamedTuple

from megatron_rl.chat.missing_parts import END_OF_THINK, THINK, ArrivalCheck, Part, absent_from
from megatron_rl.chat.renderer import MARK, Renderer
from megatron_rl.chat.turn_tokens import BREAK, TurnTokens
from megatron_rl.data.left_out import Unusable
from megatron_rl.data.messages import REASONING_FIELDS, TOOL_ROLES, ChatOptions, Messages

_ANSWER = "MEGATRONRLANSWER"
_EMPTY_REASONING = re.compile(r"\A\s*(?:<think>\s*)?</think>\s*")


class Target(NamedTuple):
    """What is trained for one message."""

    prompt_end: str
    """The text before it, which decides how its first characters are tokenised."""
    text: str


class TargetWriter:
    """Writes the targets of one row. Its messages are already prepared and escaped."""

    def __init__(
        self,
        renderer: Renderer,
        turns: TurnTokens,
        check: ArrivalCheck,
        options: ChatOptions,
        origin: str,
    ) -> None:
        self._renderer = renderer
        self._turns = turns
        self._check = check
        self._options = options
        self._origin = origin

    def write(self, messages: Messages, next_role: str | None) -> Target:
        """Return the last message as the template writes it, through the token that ends it.

        If the template cuts the message's reasoning out, the reasoning is put back. Raises
        `Unusable` if anything else would be missing, or the message cannot follow its prompt.
        """
        *before, last = messages
        prompt, whole = self._render(before, last)
        lost = None
        has_reasoning = "reasoning_content" in last or END_OF_THINK in _text(last)
        if (added := _after(prompt, whole)) is not None:
            text = self._through_the_end(added, last, next_role)
            lost = self._first_lost(text, messages, last)
            # An empty block of reasoning has no text to search for.
            lacks_block = END_OF_THINK in _text(last) and END_OF_THINK not in text
            if not lost and not (lacks_block and self._can_reason(prompt)):
                return Target(prompt, text)
        if self._can_reason(prompt) and (has_reasoning or not lost):
            target = self._with_reasoning_put_back(before, last, next_role)
            if target is not None:
                return target
        if has_reasoning and prompt.rstrip().endswith(END_OF_THINK):
            raise Unusable.because(
                "a message has reasoning, and the chat template turns reasoning off",
                self._origin,
                "turn it on in `chat_template_kwargs`, usually with `enable_thinking: true`, or "
                "for DeepSeek with `thinking: true`",
            )
        if lost:
            raise self._left_out(lost)
        raise Unusable.because(
            "the model could not have written a message after its prompt",
            self._origin,
            f"the chat template opens a response with {_shown(prompt[-60:])}, and ends with "
            f"{_shown(whole[-80:])} once message {len(messages)} is added",
        )

    def _render(self, before: Messages, last: dict[str, Any]) -> tuple[str, str]:
        """Render the prompt, and the conversation with `last`, from a place that they share."""
        prompt, whole = self._render_both(before, last)
        if _after(_without_open_reasoning(prompt), whole) is not None:
            return prompt, whole
        # Some templates rewrite earlier turns as a chat grows. Only the last one matters here.
        prompt, whole = self._render_both([*before[:-1], before[-1] | {"content": MARK}], last)
        return prompt.partition(MARK)[2], whole.partition(MARK)[2]

    def _render_both(self, before: Messages, last: dict[str, Any]) -> tuple[str, str]:
        prompt = self._renderer.apply(before, self._options, "new turn", self._origin)
        whole = self._renderer.apply([*before, last], self._options, "closed turn", self._origin)
        return prompt, whole

    def _can_reason(self, prompt: str) -> bool:
        """Say whether the model knows `<think>`, and this prompt has not already closed it."""
        is_known = THINK in self._renderer.source or END_OF_THINK in self._renderer.source
        return is_known and not prompt.rstrip().endswith(END_OF_THINK)

    def _with_reasoning_put_back(
        self, before: Messages, last: dict[str, Any], next_role: str | None
    ) -> Target | None:
        """Have the template write the message without its reasoning, and put that in front."""
        answer = _text(last).rpartition(END_OF_THINK)[2].lstrip()
        bare = {name: value for name, value in last.items() if name not in REASONING_FIELDS}
        bare["content"] = _ANSWER if answer or "tool_calls" not in last else ""
        prompt, whole = self._render(before, bare)
        header = _without_open_reasoning(prompt)
        if (added := _after(header, whole)) is None:
            return None
        opening = prompt[len(header) :]
        reasoning = _text(last).removesuffix(answer) if END_OF_THINK in _text(last) else ""
        if "reasoning_content" in last or not reasoning:
            gap = opening.removeprefix(THINK) if opening else "\n"
            thought = last.get("reasoning_content", "").strip()
            reasoning = f"{THINK}{gap}{thought}{gap}{END_OF_THINK}{gap}{gap}{reasoning}"
        if opening:
            reasoning = reasoning.lstrip().removeprefix(THINK).removeprefix(opening[len(THINK) :])
        else:  # The template's white space before a message goes before its reasoning.
            reasoning = added.removesuffix(added.lstrip()) + reasoning
        body = _EMPTY_REASONING.sub("", added).lstrip().replace(_ANSWER, answer)
        text = self._through_the_end(reasoning + body, last, next_role)
        if lost := self._first_lost(text, [*before, bare], last):
            raise self._left_out(lost)
        return Target(prompt, text)

    def _through_the_end(self, text: str, last: dict[str, Any], next_role: str | None) -> str:
        """Cut the text where sampling would stop, or add the token at which it stops."""
        turns = self._turns
        if end := turns.end_pattern.search(text):
            return text[: end.end()]
        if turns.next_role_ends_turn and next_role in ("user", *TOOL_ROLES):
            return text + (turns.after_reply if next_role == "user" else turns.after_call)
        return text + (turns.call_closing if "tool_calls" in last else turns.after_reply)

    def _first_lost(self, text: str, rendered: Messages, last: dict[str, Any]) -> Part | None:
        """Return a part of `last` that `text` lacks. `rendered` is what the template was given."""
        unwritten = self._check.lost_from_reply(rendered, self._options, self._origin)
        return next(absent_from(text, [last]), None) or next(unwritten, None)

    def _left_out(self, lost: Part) -> Unusable:
        reason = f"the model's chat template leaves out the assistant's {lost.kind}"
        advice = ". Write it in `content` to train it as text" if lost.kind == "reasoning" else ""
        return Unusable.because(reason, self._origin, lost.quote() + advice)


def _text(message: dict[str, Any]) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _after(prompt: str, whole: str) -> str | None:
    """Return what `whole` adds to the prompt, or None if it does not start with the prompt.

    A generation prompt may end in other white space than the template puts before a message.
    """
    if whole and whole.startswith(prompt):
        return whole[len(prompt) :]
    trimmed = prompt.rstrip()
    return whole[len(trimmed) :].lstrip() if trimmed and whole.startswith(trimmed) else None


def _without_open_reasoning(prompt: str) -> str:
    """Remove the `<think>` with which some generation prompts end."""
    trimmed = prompt.rstrip()
    return trimmed.removesuffix(THINK) if trimmed.endswith(THINK) else prompt


def _shown(text: str) -> str:
    return repr(text.replace(BREAK, ""))
