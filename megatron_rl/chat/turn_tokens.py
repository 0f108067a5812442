"""Find the tokens with which a template opens and closes turns, and keep them out of messages.

The rule: only the template may open or close a turn. Where a message, a tool's schema or a
template variable spells such a token, the model gets ordinary text. Tokens that belong inside a
turn, such as `<think>` and `<tool_call>`, stay tokens, and so does whatever the model sampled.

`TurnTokens.escape` puts `BREAK` inside each spelling before the template runs, so the tokenizer
does not recognise it. `EscapedEncoder` deletes `BREAK` after control tokens have been matched and
before words are split, so the text gets exactly the ids that it has in its context.
"""

import json
import re
import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

from megatron_rl.chat.renderer import MARK, QUESTION, Renderer, calling_message, result_message
from megatron_rl.runtime.errors import UserError

BREAK = f"{secrets.randbelow(10**30):030}"
"""Digits, because they pass through `tojson`, `repr` and changes of case unchanged.

Each process draws its own, so no data can hold them. They never affect the ids.
"""

# Templates write these between messages too, but users are meant to write them in content.
_INSIDE_A_TURN = {
    *("<think>", "</think>", "[THINK]", "[/THINK]"),
    *("<tool_response>", "</tool_response>"),
}
_REPLY = {"role": "assistant", "content": MARK}


def control_tokens(tokenizer: Any) -> dict[str, int]:
    """Return the ids of the added tokens that are markup, and not words or white space.

    The flag `special` does not tell them apart: DeepSeek's role tokens lack it.
    """
    return {
        token.content: number
        for number, token in tokenizer.added_tokens_decoder.items()
        if len(token.content.strip()) > 1 and (token.special or token.content[0] in "<[")
    }


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern for the longest of these texts. With none, it never matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class TurnTokens:
    """One template's turn tokens, as text. `stops` are the model's own EOS tokens."""

    def __init__(self, renderer: Renderer, control: Collection[str], stops: Sequence[str]) -> None:
        self._renderer = renderer
        self._control = any_of(control)
        self._stops = stops

    @cached_property
    def after_reply(self) -> str:
        """The token that ends a reply. It is empty if the template has no such token."""
        closed = self._renderer.probe([QUESTION, _REPLY]).partition(MARK)[2]
        followed = self._renderer.probe([QUESTION, _REPLY, QUESTION]).partition(MARK)[2]
        return self._first_token(closed.strip() or followed)

    @cached_property
    def next_role_ends_turn(self) -> bool:
        """Whether turns have no closing token, as in GLM, so the model writes the next role's."""
        closed = self._renderer.probe([QUESTION, _REPLY])
        return bool(self.after_reply) and closed.rstrip().endswith(MARK)

    @cached_property
    def after_call(self) -> str:
        """The token that ends a turn with tool calls."""
        closed = self._renderer.probe([QUESTION, calling_message()]).rstrip()
        if closed and self.next_role_ends_turn:
            followed = self._renderer.probe([QUESTION, calling_message(), result_message("?")])
            return self._first_token(followed.removeprefix(closed)) or self.after_reply
        tokens = self._control.findall(closed.partition(MARK)[2])
        if not tokens or self.after_reply in tokens or not closed.endswith(tokens[-1]):
            return self.after_reply
        # A token that is written once for each call closes a call, and not the turn.
        is_repeated = self._two_calls.count(tokens[-1]) > closed.count(tokens[-1])
        return self.after_reply if is_repeated else tokens[-1]

    @cached_property
    def call_closing(self) -> str:
        """What must follow calls that the template leaves open, through the end of the turn.

        DeepSeek-V3's template closes a list of calls only if the list has several.
        """
        closed = self._renderer.probe([QUESTION, calling_message()]).partition(MARK)[2]
        rest = self._two_calls.rpartition(MARK)[2].removeprefix(closed).rstrip()
        return rest if self.after_call and rest.endswith(self.after_call) else self.after_call

    def ends_a_call(self, response: str) -> bool:
        """Say whether a response ends with the token that closes a call, such as `</tool_call>`."""
        return bool(self._last_token_of_call) and response.rstrip().endswith(
            self._last_token_of_call
        )

    @property
    def ends(self) -> list[str]:
        """The tokens with which the template ends the model's turns."""
        return [token for token in dict.fromkeys([self.after_reply, self.after_call]) if token]

    @cached_property
    def end_pattern(self) -> re.Pattern[str]:
        """Matches any token at which sampling stops."""
        return any_of([*self._stops, *self.ends])

    @cached_property
    def all(self) -> set[str]:
        """Every token that opens or closes a turn, or the whole conversation."""
        probe = self._renderer.probe
        chat = [QUESTION, _REPLY, QUESTION]
        texts = [probe(chat, "new turn"), probe(chat[:2])]
        texts += [
            probe([{"role": role, "content": "?"}, *chat]) for role in ("system", "developer")
        ]
        tokens = set(self._control.findall(" ".join(texts)))
        used = [QUESTION, calling_message(), result_message("?"), _REPLY]
        with_tools = probe(used, tools=True) + probe(chat[:1], "new turn", tools=True)
        in_calls = probe(used[:2]) + self._two_calls
        tokens |= set(self._control.findall(with_tools)) - set(self._control.findall(in_calls))
        always = [*self._stops, *self.ends, *self._renderer.text_boundaries]
        return tokens.union(filter(self._control.fullmatch, always)) - _INSIDE_A_TURN

    def escape(self, value: Any, sampled: Sequence[str] = ()) -> Any:
        """Copy a JSON value, with `BREAK` inside each turn token that its strings spell.

        A string that is a piece of one of the `sampled` responses is left as it is.
        """
        if isinstance(value, str):
            escaped = self._first_characters.sub(rf"\g<0>{BREAK}", value)
            is_kept = escaped == value or any(value.strip() in response for response in sampled)
            return value if is_kept else escaped
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item, sampled) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, sampled) for item in value]
        return value

    @cached_property
    def _first_characters(self) -> re.Pattern[str]:
        """Matches the first character of a turn token, or of its start at the end of a string.

        The rest of the token could come from the next part of the message, or from the template.
        """
        choices = []
        for token in sorted(self.all):
            starts = "|".join(re.escape(token[1:end]) for end in range(1, len(token)))
            choices.append(rf"{re.escape(token[0])}(?={re.escape(token[1:])}|(?:{starts})\s*\Z)")
        return re.compile("|".join(choices) or "(?!)")

    @cached_property
    def _two_calls(self) -> str:
        return self._renderer.probe([QUESTION, calling_message(count=2)])

    @cached_property
    def _last_token_of_call(self) -> str:
        closed = self._renderer.probe([QUESTION, calling_message()]).partition(MARK)[2]
        return "".join(self._control.findall(closed.rstrip().removesuffix(self.after_call))[-1:])

    def _first_token(self, text: str) -> str:
        match = self._control.match(text.lstrip())
        return match[0] if match else ""


class EscapedEncoder:
    """Encodes text that holds `BREAK`, with a changed copy of the model's tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        import tokenizers

        self._control = control_tokens(tokenizer)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(
                "a message spells a token that opens or closes a turn, and only a tokenizer "
                "with a tokenizer.json can encode that as plain text"
            )
        saved = json.loads(tokenizer.backend_tokenizer.to_str())
        delete = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        steps = [delete, saved["normalizer"]] if saved["normalizer"] else [delete]
        saved["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in saved["added_tokens"]:
            # A normalized token would be matched after `BREAK` is deleted.
            token["normalized"] &= token["content"] not in self._control
        if merges := saved["model"].get("merges"):
            # A vocabulary from SentencePiece may merge "<" and "s>" into the token "<s>".
            saved["model"]["merges"] = [
                pair for pair in merges if "".join(pair) not in self._control
            ]
        saved |= {"truncation": None, "padding": None}
        self._core = tokenizers.Tokenizer.from_str(json.dumps(saved))

    def encode(self, text: str, origin: str) -> list[int]:
        ids = self._core.encode(text, add_special_tokens=False).ids
        counts = Counter(ids)
        for token, number in self._control.items():
            is_escaped = counts[number] and token[0] + BREAK + token[1:] in text
            if is_escaped and counts[number] > text.count(token):
                raise UserError(f"{origin}: the tokenizer cannot encode {token} as plain text")
        return ids
