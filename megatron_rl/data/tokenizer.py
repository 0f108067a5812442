"""Text to token ids, by the model's own tokenizer and chat template."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from megatron_rl.runtime.errors import UserError


class Tokenizer:
    """Loaded on first use, so that rollouts given as ids need no tokenizer files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        # Without its files, AutoTokenizer can return an empty tokenizer rather than fail.
        if not self._has_files():
            raise UserError(f"text needs a tokenizer, and {self._folder} has none")
        return AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)

    @cached_property
    def eos_ids(self) -> list[int]:
        """Every id that ends a response, the tokenizer's own first."""
        ids = [self._tokenizer.eos_token_id]
        for name in ("generation_config.json", "config.json"):
            if (path := self._folder / name).exists():
                listed = json.loads(path.read_bytes()).get("eos_token_id")
                ids += listed if isinstance(listed, list) else [listed]
        return [token for token in dict.fromkeys(ids) if token is not None]

    def encode_prompt(self, prompt: Any, origin: str) -> list[int]:
        """A string is taken as it is. Chat messages go through the template."""
        if isinstance(prompt, str):
            return self._encode(prompt, origin, add_special_tokens=True)
        if not _is_chat(prompt):
            raise UserError(
                f"{origin}: the prompt must be a string or a list of messages "
                f"with `role` and `content`, not {prompt!r:.80}"
            )
        return self._encode(self._render(prompt, origin), origin)

    def encode_response(self, response: str, finished: bool, origin: str) -> list[int]:
        ids = self._encode(response, origin)
        needs_eos = finished and not (ids and ids[-1] in self.eos_ids)
        return ids + self.eos_ids[:1] if needs_eos else ids

    def encode_observation(
        self, observation: Any, chat: bool, after_eos: bool, origin: str
    ) -> list[int]:
        """The ids between one response and the next. Nothing earlier is tokenised again."""
        if not chat:
            if not isinstance(observation, str):
                raise UserError(
                    f"{origin} must be a string, as the prompt was, not {observation!r:.80}"
                )
            return self._encode(observation, origin)
        messages = (
            [{"role": "user", "content": observation}]
            if isinstance(observation, str)
            else observation
        )
        if not _is_chat(messages):
            raise UserError(f"{origin} must be a string or chat messages, not {observation!r:.80}")
        # The template is shown a stand-in conversation, and what it writes after the mark is kept.
        mark = "MEGATRONRLRESPONSE"
        stand_in = [{"role": "user", "content": "?"}, {"role": "assistant", "content": mark}]
        rendered = self._render([*stand_in, *messages], origin).partition(mark)[2]
        ids = self._encode(rendered, origin)
        ends = [index for index, token in enumerate(ids[:2]) if token in self.eos_ids]
        return ids[ends[0] + 1 :] if after_eos and ends else ids

    def spell(self, ids: Iterable[int]) -> list[str]:
        """Each token's text, to show. Without a tokenizer, its id."""
        if not self._has_files():
            return [f"{token} " for token in ids]
        # Decoded after another token, since some tokenizers drop a text's first space.
        decode, (lead, *_) = self._tokenizer.decode, self._encode("a", "")
        return [decode([lead, int(token)]).removeprefix(decode([lead])) for token in ids]

    def _has_files(self) -> bool:
        names = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
        return any((self._folder / name).exists() for name in names)

    def _encode(self, text: str, origin: str, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"{origin}: the text has half a character, {text[error.start]!r}"
            ) from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _render(self, messages: list[dict[str, Any]], origin: str) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise UserError(f"{origin}: the model's chat template failed: {error}") from error

    def decode_response(self, ids: list[int]) -> str:
        # An EOS from the generation config need not be a special token of the tokenizer.
        text_ids = ids[:-1] if ids and ids[-1] in self.eos_ids else ids
        return self._tokenizer.decode(text_ids, skip_special_tokens=True)


def _is_chat(prompt: Any) -> bool:
    if not isinstance(prompt, list) or not prompt:
        return False
    return all(
        isinstance(message, dict) and "role" in message and {"content", "tool_calls"} & set(message)
        for message in prompt
    )
