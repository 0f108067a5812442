"""Rows to imitate, in TRL's forms: `messages`, or `prompt` with `completion`."""

from collections.abc import Iterator

import numpy as np

from megatron_rl.data.chat import as_messages, chat_options, is_chat, prompt_from_cell
from megatron_rl.data.rows import check_annotations, group_key, label, sample_from_row
from megatron_rl.data.sample import Sample
from megatron_rl.data.text import Row
from megatron_rl.data.tokenizer import EncodedChat, Tokenizer
from megatron_rl.runtime.errors import UserError, warn_once

_TEXT_COLUMNS = ("messages", "prompt", "completion")


def is_example(row: Row) -> bool:
    """Whether the row holds text to imitate, and not a sampled response."""
    given = {name for name, value in row.fields.items() if value is not None}
    return bool(given & {"messages", "completion"}) and not given & {"response", "response_ids"}


def as_trajectory(row: Row, number: int) -> Row:
    """The file's `number`-th row, checked. It is a group too, unless it has a reward to compare."""
    check_annotations(row)
    fields, messages = row.fields | {"trajectory_id": number}, row.fields.get("messages")
    if label(fields.get("group_id")) is None:
        if label(fields.get("reward")) is None:
            fields["group_id"] = f"example {number}"
        elif isinstance(messages, list) and not fields.get("completion"):
            fields["group_id"] = group_key(Row(fields | {"prompt": messages[:-1]}, row.origin))
        else:
            fields["group_id"] = group_key(row)
    return Row(fields, row.origin)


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
        if number < len(turns):
            fields["reward"] = None
        origin = f"{row.origin}, turn {number}" if len(turns) > 1 else row.origin
        samples.append(sample_from_row(Row(fields, origin), tokenizer))
    return samples


def _turns(row: Row, tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Each one's prompt, as inference would render it, and its response."""
    origin, options = row.origin, chat_options(*row)
    # A table's empty cell is an empty string.
    messages, prompt = (
        prompt_from_cell(row.fields.get(name) or None, origin) for name in ("messages", "prompt")
    )
    completion, first = row.fields.get("completion"), 1
    if not isinstance(prompt, str) and is_chat(parsed := prompt_from_cell(completion, origin)):
        completion = parsed
    if prompt is not None and completion is not None and (completion or messages is None):
        if not completion:
            warn_once("a completion is empty, so the model learns to say nothing", origin)
        is_begun = is_chat(prompt) and prompt[-1]["role"] == "assistant"
        if isinstance(completion, str) and (isinstance(prompt, str) or is_begun):
            ids = np.array(tokenizer.encode_prompt(prompt, origin, options), np.int32)
            before = str(prompt[-1].get("content")) if is_begun else prompt
            yield ids, tokenizer.encode_completion(before, completion, is_begun, origin)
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
