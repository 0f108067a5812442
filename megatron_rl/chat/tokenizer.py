"""Text to token ids and back, by the model's own tokenizer and chat template."""

import copy
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_rl.chat.template import ChatTemplate
from megatron_rl.chat.template_files import reconcile_template_files
from megatron_rl.chat.turn_tokens import BREAK, EscapedEncoder
from megatron_rl.data.left_out import Unusable
from megatron_rl.data.messages import ChatOptions, Messages, as_messages, is_chat
from megatron_rl.runtime.errors import UserError, read_settings, warn_once

NO_OPTIONS = ChatOptions()
# Cutting a text short changes its last few tokens, and never this many.
_TOKENS_AT_A_CUT = 1024
_CHARACTERS_OF_CONTEXT = 64
_TOKENS_OF_CONTEXT = 8


class TooLong(UserError):
    """A text has more tokens than the limit that it was encoded with."""


class EncodedChat(NamedTuple):
    """A rendered chat and its ids, which a later one that starts alike can take over."""

    text: str = ""
    ids: np.ndarray = np.zeros(0, np.int32)


class Tokenizer:
    """Loaded on first use, so that rollouts given as ids need no tokenizer files."""

    def __init__(self, folder: Path, chat_template_kwargs: Mapping[str, Any] | None = None) -> None:
        self._folder, self._variables = folder, chat_template_kwargs or {}
        self.extended_template: str | None = None
        """The template that `showing_tools` has put in the place of the run's own."""

    @cached_property
    def eos_ids(self) -> list[int]:
        """Every id that ends a response: the tokenizer's, the model's and the template's.

        The template's are the tokens after a reply and after a tool call. In GLM's, these are
        the tokens that open the next role's turn.
        """
        ends = self._tokenizer.convert_tokens_to_ids(self.template.ends)
        ids = dict.fromkeys([*self._listed_eos_ids, *ends])
        return [token for token in ids if isinstance(token, int) and 0 <= token < self._vocab]

    def add_eos_ids(self, ids: Iterable[int]) -> None:
        """Let these ids end a response too, such as a teacher's."""
        added = (token for token in ids if token < self._vocab)
        self.eos_ids = list(dict.fromkeys([*self.eos_ids, *added]))

    def showing_tools(self) -> "Tokenizer":
        """Return a tokenizer for SFT rows with `tools`, extending a template that lacks them."""
        source = self.template.tool_support(NO_OPTIONS).template_for_sft
        if source is None:
            return self
        extended = copy.copy(self)
        extended.template = self.template.with_source(source)
        extended.extended_template = source
        return extended

    @cached_property
    def image_ids(self) -> set[int]:
        """The tokens that stand for an image, if the model has a vision tower."""
        names = "image_token_id", "video_token_id", "image_token_index", "boi_token_index"
        return {self._config[name] for name in names if name in self._config}

    def encode_prompt(
        self, prompt: Any, origin: str, options: ChatOptions = NO_OPTIONS, limit: int | None = None
    ) -> list[int]:
        """Encode a string as it is, after one BOS at most, or messages through the template."""
        if isinstance(prompt, str):
            if options.tools and options.is_example:
                raise Unusable.because(
                    "a string prompt has no place for `tools`", origin, "write it as messages"
                )
            if options.tools or options.variables or self._variables:
                warn_once("tools and chat_template_kwargs do nothing for a string prompt", origin)
            ids = self._encode(prompt, origin, limit)
            has_start = ids[: len(self._start_ids)] == self._start_ids
            return self._checked(ids if has_start else self._start_ids + ids, origin, limit)
        if not is_chat(prompt):
            raise UserError(
                f"{origin}: the prompt must be a string or a list of messages "
                f"with `role` and `content`, not {prompt!r:.80}"
            )
        ids = self._encode(self.template.render(prompt, options, origin), origin, limit)
        if getattr(self._tokenizer, "sanitize_control_tokens", False):
            return self._checked(
                self.template.sanitized_ids(prompt, options, origin), origin, limit
            )
        return ids

    def encode_next_chat(
        self,
        messages: Messages,
        origin: str,
        options: ChatOptions,
        limit: int | None,
        last: EncodedChat,
    ) -> EncodedChat:
        """`encode_prompt`'s ids. The turns that it shares with `last` are not tokenised again."""
        if not is_chat(messages) or getattr(self._tokenizer, "sanitize_control_tokens", False):
            ids = self.encode_prompt(messages, origin, options, limit)
            return EncodedChat("", np.array(ids, np.int32))
        text = self.template.render(messages, options, origin)
        characters, tokens = self._shared_turns(text, last)
        rest = self._encode(text[characters:], origin, None if limit is None else limit - tokens)
        return EncodedChat(text, np.concatenate([last.ids[:tokens], np.array(rest, np.int32)]))

    def encode_response(
        self, response: str, chat: bool, finished: bool, origin: str, prompt_ids: Sequence[int] = ()
    ) -> list[int]:
        """Encode text that was sampled after a prompt. If it is finished, add its closing token."""
        if prompt_ids:
            ids = self._encode_after(
                self.decode(prompt_ids[-_TOKENS_OF_CONTEXT:]), response, origin
            )
        else:
            ids = self._encode(response, origin)
        return self._ended(ids, response, chat) if finished else ids

    def encode_continuation(
        self, prompt: Any, completion: str, origin: str, options: ChatOptions, limit: int | None
    ) -> tuple[np.ndarray, list[int]]:
        """Encode a string or a chat's open last message, and the text that finishes it."""
        prompt_ids = np.array(self.encode_prompt(prompt, origin, options, limit), np.int32)
        is_a_chat = not isinstance(prompt, str)
        if is_a_chat:
            prompt = self.template.render(prompt, options, origin)
            completion = self.template.turn_tokens(options, origin).escape(completion)
        ids = self._encode_after(prompt, completion, origin)
        return prompt_ids, self._ended(ids, completion, is_a_chat)

    def encode_last_message(
        self, messages: Messages, origin: str, options: ChatOptions, next_role: str | None = None
    ) -> list[int]:
        """Encode what the model writes for the last message, through the token that ends it."""
        prompt_end, text = self.template.render_target(messages, next_role, options, origin)
        return self._ended(self._encode_after(prompt_end, text, origin), text, chat=False)

    def text_with_turn_tokens(self, ids: Sequence[int], options: ChatOptions) -> list[str]:
        """Return a response's text for `ChatOptions.sampled`, if the model sampled a turn token.

        The list is empty if the model also spelt such a token out, since that must stay text.
        """
        text = self.decode_response(ids)
        body = list(ids[:-1] if self.ends_with_eos(ids) else ids)
        tokens = [token for token in self.template.turn_tokens(options, "").all if token in text]
        numbers = self._tokenizer.convert_tokens_to_ids(tokens)
        is_exact = list(map(text.count, tokens)) == list(map(body.count, numbers))
        return [text] if tokens and is_exact else []

    def encode_observation(
        self, observation: Any, chat: ChatOptions | None, origin: str, limit: int
    ) -> list[int]:
        """Encode what stands between one response and the next, and nothing earlier.

        In a chat, that includes the token that closes the response. `chat` is None if the episode
        began with a string.
        """
        if chat is None:
            if not isinstance(observation, str):
                raise UserError(
                    f"{origin} must be a string, as the prompt was, not {observation!r:.80}"
                )
            self._encode(observation, origin, limit + _TOKENS_AT_A_CUT)  # refuses a huge one early
            return self._checked(self._encode_after("\n", observation, origin), origin, limit)
        if isinstance(observation, str):
            observation = as_messages(observation)
        if not is_chat(observation):
            raise UserError(f"{origin} must be a string or chat messages, not {observation!r:.80}")
        text = self.template.render_after_response(observation, chat, origin)
        return self._encode(text, origin, limit)

    def decode_response(self, ids: Sequence[int]) -> str:
        """Only the closing EOS is left out: `<think>` and `<tool_call>` may be special too."""
        return self._tokenizer.decode(ids[:-1] if self.ends_with_eos(ids) else ids)

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """All of them, control tokens too, to show. Without a tokenizer, the ids."""
        if not self.has_files:
            return " ".join(map(str, ids))
        return self._tokenizer.decode(np.asarray(ids).tolist())

    def ends_with_eos(self, ids: Sequence[int]) -> bool:
        return len(ids) > 0 and ids[-1] in self.eos_ids

    def ends_with_stop(self, ids: Sequence[int], stop: Sequence[str]) -> bool:
        """Whether a response's last tokens hold one of these strings."""
        if not stop:
            return False
        # A token has at least one byte, and the first may lose a space in decoding.
        tail = self._tokenizer.decode(ids[-max(len(each.encode()) for each in stop) - 1 :])
        return any(each in tail for each in stop)

    def spell(self, ids: Iterable[int]) -> list[str]:
        """Each token's text, to show. Without a tokenizer, its id."""
        if not self.has_files:
            return [f"{token} " for token in ids]
        # Decoded after another token, since some tokenizers drop a text's first space.
        decode, (lead, *_) = self._tokenizer.decode, self._encode("a", "")
        return [decode([lead, int(token)]).removeprefix(decode([lead])) for token in ids]

    def _ended(self, ids: list[int], text: str, chat: bool) -> list[int]:
        """Add the token that ends the text: the template's in a chat, and otherwise the EOS."""
        if self.ends_with_eos(ids):
            return ids
        for turns in self.template.own_turn_tokens[:1] if chat else ():
            if end := self._ids_of(
                turns.after_call if turns.ends_a_call(text) else turns.after_reply
            ):
                return ids + end
        return ids + self.eos_ids[:1]

    def _encode_after(self, before: str, text: str, origin: str) -> list[int]:
        """Encode a text in its context, since by itself it may get a leading space.

        The prompt's ids are fixed, so a token that would span the two is split. The text is then
        encoded after some other character that it does not merge with.
        """
        for context in (before[-_CHARACTERS_OF_CONTEXT:], "\n", "0", "~"):
            start = self._encode(context, origin)
            both = self._encode(context + text, origin)
            if both[: len(start)] == start:
                return both[len(start) :]
        return self._encode(text, origin)

    def _shared_turns(self, text: str, last: EncodedChat) -> tuple[int, int]:
        """Characters and tokens, up to an end of a turn: no token can span that control token."""
        if not self._end_of_turn:
            return 0, 0
        (token,) = self._end_of_turn
        mark = self._tokenizer.convert_ids_to_tokens(token)
        places = np.flatnonzero(last.ids == token)
        earlier, turns = last.text.split(mark)[:-1], text.split(mark)[:-1]
        shared = sum(takewhile(bool, map(operator.eq, earlier, turns)))
        if not shared or len(places) != len(earlier):
            return 0, 0
        return len(mark.join(turns[:shared])), int(places[shared - 1])

    def vocabulary(self) -> dict[int, str]:
        """Each token that the model has a row for, by its id."""
        numbered = self._tokenizer.get_vocab().items()
        return {number: token for token, number in numbered if number < self._vocab}

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        # Without its files, AutoTokenizer can return an empty tokenizer rather than fail.
        if not self.has_files:
            raise UserError(f"text needs a tokenizer, and {self._folder} has none")
        try:
            tokenizer = AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        except Exception as error:  # its libraries' errors have no common base
            for path in self._folder.glob("*.json"):
                read_settings(path)  # which names a file that is cut short
            raise UserError(f"cannot load the tokenizer in {self._folder}: {error}") from error
        if not self._variables.get("chat_template"):
            reconcile_template_files(tokenizer, self._folder)
        return tokenizer

    @cached_property
    def template(self) -> ChatTemplate:
        stops = self._tokenizer.convert_ids_to_tokens(self._listed_eos_ids)
        return ChatTemplate(self._tokenizer, self._variables, [token for token in stops if token])

    @cached_property
    def _listed_eos_ids(self) -> list[int]:
        # As in Transformers, config.json counts only where there is no generation config.
        listed = (self._settings("generation_config.json") or self._config).get("eos_token_id")
        ids = [self._tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        return [token for token in ids if isinstance(token, int) and 0 <= token < self._vocab]

    @cached_property
    def _end_of_turn(self) -> list[int]:
        """The control token that ends a reply in the template. A base model's EOS is another."""
        variants = self.template.own_turn_tokens
        return self._ids_of(variants[0].after_reply) if variants else []

    def _ids_of(self, token: str) -> list[int]:
        """Return the id of a control token in a list, which is empty if the model lacks it."""
        ids = self._tokenizer.convert_tokens_to_ids([token] if token else [])
        return [number for number in ids if number < self._vocab]

    @cached_property
    def _start_ids(self) -> list[int]:
        """What the tokenizer puts before a text. An EOS that it puts after one is not wanted."""
        plain = self._tokenizer.encode("a", add_special_tokens=False)
        whole = self._tokenizer.encode("a", add_special_tokens=True)
        return whole[: whole.index(plain[0])] if plain else []

    @cached_property
    def _escaped_encoder(self) -> EscapedEncoder:
        return EscapedEncoder(self._tokenizer)

    @cached_property
    def _config(self) -> dict[str, Any]:
        """A model with a vision tower has the language model's fields one level down."""
        config = self._settings("config.json")
        return (config.get("text_config") or {}) | {
            k: v for k, v in config.items() if v is not None
        }

    @cached_property
    def _vocab(self) -> int:
        """The rows of the model's embedding, which tokens added later may lie beyond."""
        return self._config.get("vocab_size") or len(self._tokenizer)

    def _settings(self, name: str) -> dict[str, Any]:
        return read_settings(self._folder / name) if (self._folder / name).exists() else {}

    @cached_property
    def has_files(self) -> bool:
        """A model may come without a tokenizer, for rollouts that are given as ids."""
        names = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
        return any((self._folder / name).exists() for name in names)

    def _encode(self, text: str, origin: str, limit: int | None = None) -> list[int]:
        """Tokenising takes 170 bytes a character, so a long text's start is tried first."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"{origin}: the text has half a character, {text[error.start]!r}"
            ) from None
        size = len(text) if limit is None else 8 * (max(limit, 0) + _TOKENS_AT_A_CUT)
        while True:
            if BREAK in text:
                ids = self._escaped_encoder.encode(text[:size], origin)
            else:
                ids = self._tokenizer.encode(text[:size], add_special_tokens=False, verbose=False)
            if limit is None or size >= len(text) or len(ids) > limit + _TOKENS_AT_A_CUT:
                return self._checked(ids, origin, limit)
            size *= 2

    def _checked(self, ids: list[int], origin: str, limit: int | None) -> list[int]:
        if limit is not None and len(ids) > limit:
            raise TooLong(f"{origin} has over {limit} tokens")
        if (largest := max(ids, default=0)) >= self._vocab:
            raise UserError(
                f"{origin}: the token {self._tokenizer.convert_ids_to_tokens(largest)!r} has "
                f"the id {largest}, and the model's embedding has only {self._vocab} rows: it was "
                "added to the tokenizer without `resize_token_embeddings`"
            )
        return ids
