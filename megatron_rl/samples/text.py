"""Text to token ids, by the model's own tokenizer and chat template."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_rl.errors import UserError


class Tokenizer:
    """Loaded on first use, so that rollouts given as ids need no tokenizer files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        # Without its files, AutoTokenizer can return an empty tokenizer rather than fail.
        names = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
        if not any((self._folder / name).exists() for name in names):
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
        from jinja2 import TemplateError

        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt)
        if not _is_chat(prompt):
            raise UserError(
                f"{origin}: the prompt must be a string or a list of messages "
                f"with `role` and `content`, not {prompt!r:.80}"
            )
        try:
            return self._tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_dict=False
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise UserError(f"{origin}: the model's chat template failed: {error}") from error

    def encode_response(self, response: str, finished: bool) -> list[int]:
        ids = self._tokenizer.encode(response, add_special_tokens=False)
        needs_eos = finished and not (ids and ids[-1] in self.eos_ids)
        return ids + self.eos_ids[:1] if needs_eos else ids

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
