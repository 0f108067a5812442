"""Rows to imitate, in TRL's forms: `messages`, or `prompt` with `completion`."""

from collections.abc import Iterator

import numpy as np

from megatron_rl.data.chat import as_messages, chat_options, is_chat, prompt_from_cell
from megatron_rl.data.rows import label, sample_from_row
from megatron_rl.data.sample import Sample
from megatron_rl.data.text import Row
from megatron_rl.data.tokenizer import EncodedChat, Tokenizer
from megatron_rl.runtime.errors import UserError

_TEXT_COLUMNS = ("messages", "prompt", "completion")


def is_example(row: Row) -> bool:
    given = {name for name, value in row.fields.items() if value is not None}
    return bool(given & {"messages", "completion"}) and not given & {"response", "response_ids"}


def as_own_group(row: Row) -> Row:
    """Two examples with one prompt are not compared, so nothing else makes them a group."""
    group = label(row.fields.get("group_id")) or row.origin
    return Row(row.fields | {"group_id": group}, row.origin)


def samples_of_example(row: Row, tokenizer: Tokenizer | None) -> list[Sample]:
    """One trajectory, with a turn for each of the assistant's messages."""
    if tokenizer is None:
        raise UserError(f"{row.origin}: text needs a tokenizer (for inspect: --config)")
    turns = list(_turns(row, tokenizer))
    if not turns:
        raise UserError(
            f"{row.origin}: no message is the assistant's, so there is nothing to learn"
        )
    others = {name: value for name, value in row.fields.items() if name not in _TEXT_COLUMNS}
    samples = []
    for number, (prompt, response) in enumerate(turns, 1):
        fields = others | {"prompt_ids": prompt, "response_ids": response}
        fields["trajectory_id"] = row.origin
        if number < len(turns):
            fields["reward"] = None
        origin = f"{row.origin}, turn {number}" if len(turns) > 1 else row.origin
        samples.append(sample_from_row(Row(fields, origin), tokenizer))
    return samples


def _turns(row: Row, tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Each one's prompt, as inference would render it, and its response."""
    origin, options = row.origin, chat_options(*row)
    messages, prompt, completion = (
        prompt_from_cell(row.fields.get(name), origin) for name in _TEXT_COLUMNS
    )
    first = 1
    if prompt is not None and completion is not None:
        if isinstance(prompt, str) and isinstance(completion, str):
            ids = np.array(tokenizer.encode_prompt(prompt, origin, options), np.int32)
            yield ids, tokenizer.encode_completion(prompt, completion, origin)
            return
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        if not (is_chat(completion) and (isinstance(prompt, str) or is_chat(prompt))):
            raise UserError(f"{origin}: `prompt` and `completion` must be strings or messages")
        first, messages = len(as_messages(prompt)), as_messages(prompt) + completion
    elif messages is None:
        raise UserError(f"{origin}: `completion` needs a `prompt`")
    elif not is_chat(messages):
        raise UserError(
            f"{origin}: `messages` must be a list of objects with `role` and `content`, "
            f"not {messages!r:.80}"
        )

    options, context = options._replace(may_continue=False), EncodedChat()
    for index, message in list(enumerate(messages))[first:]:
        # OpenAI's files leave a turn untrained by a weight of 0.
        if message["role"].strip().lower() == "assistant" and message.get("weight") != 0:
            context = tokenizer.encode_next_chat(messages[:index], origin, options, None, context)
            yield context.ids, tokenizer.encode_last_message(messages[: index + 1], origin, options)
