"""Prompts from a file or a dataset. Each is rendered and tokenised when its step comes."""

import logging
import math
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_rl.chat.tokenizer import Tokenizer, TooLong
from megatron_rl.config import DataConfig
from megatron_rl.config.prompts import Source
from megatron_rl.data.columns import refuse_media, template_columns, with_context
from megatron_rl.data.files.text import Row
from megatron_rl.data.messages import (
    ChatOptions,
    as_messages,
    chat_options,
    is_chat,
    prompt_from_cell,
)
from megatron_rl.data.sample import Text
from megatron_rl.runtime.errors import UserError, warn_once
from megatron_rl.sources.prompt_rows import PromptRows
from megatron_rl.sources.sft_formats import alpaca_question, standard_messages

log = logging.getLogger(__name__)

# Of more rows than that, the start tries only a sample, so it hardly depends on their number.
MOST_ROWS_TRIED_IN_FULL, ROWS_SAMPLED = 10_000, 2_000


@dataclass(frozen=True)
class Prompt:
    """One row, ready to be sampled from."""

    content: Text
    ids: np.ndarray
    options: ChatOptions
    columns: dict[str, Any]
    """The row's other fields."""
    origin: str


class Prompts:
    """Rows that were tried at the start raise their errors then. No other can end the run."""

    def __init__(
        self,
        source: Source,
        split: str,
        config: DataConfig,
        tokenizer: Tokenizer,
        max_tokens: int,
        as_chats: bool = False,
        has_turns: bool = False,
        taken_columns: Collection[str] = (),
    ) -> None:
        """Open a source of prompts, which are then read by their number.

        With `as_chats`, a string prompt is tokenised as a user's message, as an agent sends it.
        With `has_turns`, a chat is rendered as in an episode, where every template shows tools.

        `taken_columns` are columns that an agent or an environment asks for by name, and so
        applies itself. A `system` or `history` among them is not put into the prompt as well.
        """
        self._taken_columns = taken_columns
        self._as_chats = as_chats
        self._has_turns = has_turns
        self._name, self._config, self._tokenizer = str(source), config, tokenizer
        self.rows, self._max_tokens = PromptRows(source, split, config.prompt_key), max_tokens
        if not len(self.rows):
            raise UserError(f"{source} has no usable prompt: it is empty")
        is_large = len(self.rows) > MOST_ROWS_TRIED_IN_FULL
        self._try_rows(stride=math.ceil(len(self.rows) / ROWS_SAMPLED) if is_large else 1)

    def __len__(self) -> int:
        """Rows that are known not to fit do not count, if all were tried."""
        return len(self._usable)

    def __iter__(self) -> Iterator[Prompt]:
        return filter(None, map(self.get, range(len(self))))

    def get(self, index: int) -> Prompt | None:
        """None for one that must be left out."""
        try:
            return self._render(int(self._usable[index]))
        except TooLong:
            return None
        except UserError as error:
            log.warning(f"leaving a prompt out: {error}")
            return None

    def longest(self) -> int:
        """That any can have."""
        fitting = self._lengths[self._lengths <= self._max_tokens]
        return int(fitting.max()) if self.all_tried else self._max_tokens

    def shorten_to(self, max_tokens: int) -> None:
        """For an engine whose context is less than the model's."""
        if max_tokens < self._max_tokens:
            self._max_tokens = max_tokens
            self._leave_out_long_ones()

    def try_all(self) -> None:
        """For a run that began so, since its data position counts only the prompts that fit."""
        if not self.all_tried:
            self._try_rows(stride=1)

    def _try_rows(self, stride: int) -> None:
        self.all_tried, self._tried = stride == 1, range(0, len(self.rows), stride)
        self._lengths = np.full(len(self._tried), np.inf)
        self.checksum = 0
        """Of the rows that were tried, to tell a file that has changed."""
        for place, index in enumerate(self._tried):
            try:
                ids = self._render(index).ids
            except TooLong:
                continue
            self._lengths[place], self.checksum = len(ids), zlib.crc32(ids.data, self.checksum)
        self._leave_out_long_ones()

    def _leave_out_long_ones(self) -> None:
        too_long, limit = self._lengths > self._max_tokens, self._max_tokens
        count, tried = int(too_long.sum()), len(self._tried)
        if count == tried:
            raise UserError(
                f"{self._name} has no usable prompt: all {count} "
                f"{'' if self.all_tried else 'that were tried '}are over {limit} tokens"
            )
        self._usable = np.flatnonzero(~too_long) if self.all_tried else np.arange(len(self.rows))
        if count:
            first = self.rows[self._tried[int(too_long.argmax())]].origin
            log.warning(
                f"left out {count} of {tried} prompts for having over {limit} tokens "
                f"(first: {first})"
                if self.all_tried
                else f"{count} of {tried} prompts that were tried have over {limit} tokens "
                f"(first: {first}). Steps pass over such prompts, and count them"
            )

    def _render(self, index: int) -> Prompt:
        row = self.rows[index]
        fields, origin = row
        refuse_media(row)
        content = _take_prompt(row, self._config.prompt_key)
        if content in ("", []):
            raise UserError(f"{origin}: the prompt is empty")
        if _is_blank(content):
            warn_once("a prompt, or its last message, is blank", origin)
        context = {name: cell for name, cell in fields.items() if name not in self._taken_columns}
        content = with_context(content, Row(context, origin))
        if self._config.system_prompt is not None:
            content = _with_system_prompt(content, self._config.system_prompt)
        options = chat_options(template_columns(row), origin)
        shown = as_messages(content) if self._as_chats and isinstance(content, str) else content
        shown_options = options
        if self._has_turns and is_chat(shown):  # An episode gives any template its tools.
            support = self._tokenizer.template.tool_support(options)
            shown, shown_options = support.prepare(shown, options, origin)
        ids = self._tokenizer.encode_prompt(shown, origin, shown_options, self._max_tokens)
        if not ids:
            raise UserError(f"{origin}: the prompt is empty")
        if self._tokenizer.image_ids and (found := self._tokenizer.image_ids.intersection(ids)):
            token = self._tokenizer.decode([min(found)])
            raise UserError(f"{origin} has an image, by the token {token}; only text is read")
        return Prompt(content, np.array(ids, np.int32), options, fields, origin)


def _take_prompt(row: Row, key: str) -> Any:
    """Remove the prompt's column from the row, and return it as a string or as messages."""
    prompt = row.fields[key]
    if key.lower() in ("instruction", "input") and isinstance(prompt, str):
        # In Alpaca's format, the two columns together are the question.
        prompt = alpaca_question(row.fields)
    del row.fields[key]
    return prompt_from_cell(standard_messages(prompt, row.origin), row.origin)


def _is_blank(content: Any) -> bool:
    if is_chat(content) and content[-1]["role"] == "user":
        content = content[-1].get("content")
    return isinstance(content, str) and not content.strip()


def _with_system_prompt(content: Any, system_prompt: str) -> Any:
    """A chat's own system message stands."""
    if isinstance(content, str):
        content = as_messages(content)
    if not is_chat(content) or any(each["role"] in ("system", "developer") for each in content):
        return content
    return [{"role": "system", "content": system_prompt}, *content]
