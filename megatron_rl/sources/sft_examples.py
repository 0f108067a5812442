"""Turn SFT rows into samples. A row has `messages`, or a `prompt` and a `completion`.

The rule: a row is trained as it is written, or not at all. Its instructions, tools, text,
reasoning, calls and results must all reach the model, with the ids that they have in their context.
`samples_of_example` raises `Unusable` if any of them would not, and `RolloutFiles` then leaves the
row out and counts it. `arrival.py` finds what a template drops.
"""

from collections.abc import Iterator, Sized
from typing import Any

import numpy as np

from megatron_rl.chat.tokenizer import EncodedChat, Tokenizer, TooLong
from megatron_rl.data.columns import is_empty
from megatron_rl.data.files.text import Row
from megatron_rl.data.left_out import Unusable
from megatron_rl.data.messages import (
    ChatOptions,
    Messages,
    as_messages,
    chat_options,
    for_template,
    is_chat,
    is_trained,
    prompt_from_cell,
)
from megatron_rl.data.sample import Sample
from megatron_rl.runtime.errors import UserError
from megatron_rl.sources.rollout_rows import check_annotations, group_key, label, sample_from_row

_TEXT_COLUMNS = ("messages", "prompt", "completion")
_EMPTY = "the completion is empty"

_Turn = tuple[np.ndarray, list[int]]
"""The ids of a prompt and of its response."""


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


def has_tools(row: Row) -> bool:
    """Say whether the example lists tools, under that name or OpenAI's older one."""
    return row.fields.get("tools") not in (None, "", "[]", []) or bool(_functions_of(row))


def lacks_its_text(row: Row) -> bool:
    """Say whether the row is an example whose text is null, as in a table's last row `Total`."""
    names = ("messages", "completion", "response", "response_ids")
    has_column = "messages" in row.fields or "completion" in row.fields
    return has_column and all(row.fields.get(name) is None for name in names)


def samples_of_example(row: Row, tokenizer: Tokenizer, max_tokens: int | None) -> list[Sample]:
    """Return one trajectory, with a sample for each message of the assistant's that is trained."""
    if not is_empty(row.fields.get("step_loss_mask")):
        raise Unusable.because(
            "`step_loss_mask` is a column of the row", row.origin, "put it in each message instead"
        )
    try:
        turns = list(_turns(row, tokenizer, max_tokens))
    except TooLong:
        raise _too_long(row.origin, max_tokens) from None
    if not turns:
        raise Unusable.because(
            "no message is the assistant's, or each is marked as not trained", row.origin
        )
    others = {name: value for name, value in row.fields.items() if name not in _TEXT_COLUMNS}
    samples = []
    for number, (prompt, response) in enumerate(turns, 1):
        if not len(prompt):
            raise Unusable.because("the prompt is empty", row.origin)
        fields = others | {"prompt_ids": prompt, "response_ids": response}
        if number < len(turns):
            fields["reward"] = None
        origin = f"{row.origin}, turn {number}" if len(turns) > 1 else row.origin
        samples.append(sample_from_row(Row(fields, origin), tokenizer))
    return samples


def check_trainable(row: Row, samples: list[Sample], max_tokens: int | None) -> None:
    """Raise `Unusable` for an example or a rollout that is too long, or has nothing to imitate."""
    if max_tokens is not None and max(map(token_count, samples)) > max_tokens:
        raise _too_long(row.origin, max_tokens)
    # An empty response that has a score was sampled, and the score says what to learn from it.
    names = ("response_ids", "reward", "advantages", "trajectory_id")
    is_plain_text = all(row.fields.get(name) is None for name in names)
    if is_plain_text and _is_blank(row.fields.get("response")):
        raise Unusable.because(_EMPTY, row.origin)


def token_count(sample: Sample) -> int:
    """Count a sample's tokens. Ids that are not a list are left for validation to refuse."""
    parts = sample.prompt_ids, sample.response_ids
    return sum(len(ids) for ids in parts if isinstance(ids, Sized))


def _too_long(origin: str, max_tokens: int | None) -> Unusable:
    return Unusable.because(f"the row is longer than the context of {max_tokens} tokens", origin)


def _turns(row: Row, tokenizer: Tokenizer, limit: int | None) -> Iterator[_Turn]:
    origin = row.origin
    # OpenAI's older files call their tools `functions`.
    fields = row.fields | {"tools": row.fields.get("tools") or _functions_of(row)}
    options = chat_options(fields, origin, is_example=True)
    # A table's empty cell is an empty string.
    messages, prompt = (
        prompt_from_cell(row.fields.get(name) or None, origin) for name in ("messages", "prompt")
    )
    completion: Any = row.fields.get("completion")
    if isinstance(completion, int | float):
        completion = label(completion)
    if not isinstance(prompt, str) and is_chat(parsed := prompt_from_cell(completion, origin)):
        completion = parsed
    if prompt is None or _is_blank(completion):
        yield from _chat_turns(
            _whole_chat(messages, completion, origin), tokenizer, options, limit, origin
        )
        return
    is_begun = is_chat(prompt) and prompt[-1]["role"].strip().lower() == "assistant"
    is_begun = is_begun and not prompt[-1].get("tool_calls")
    if isinstance(completion, str) and (isinstance(prompt, str) or is_begun):
        yield tokenizer.encode_continuation(prompt, completion, origin, options, limit)
        return
    if isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    if not (is_chat(completion) and (isinstance(prompt, str) or is_chat(prompt))):
        raise UserError(f"{origin}: `prompt` and `completion` must be strings or messages")
    context = [message | {"weight": 0} for message in as_messages(prompt)]
    yield from _chat_turns(context + completion, tokenizer, options, limit, origin)


def _functions_of(row: Row) -> list[dict[str, Any]] | None:
    functions = row.fields.get("functions")
    if isinstance(functions, list) and all(isinstance(schema, dict) for schema in functions):
        return [{"type": "function", "function": schema} for schema in functions]
    return None


def _is_blank(completion: Any) -> bool:
    return completion is None or completion == [] or not str(completion).strip()


def _whole_chat(messages: Any, completion: Any, origin: str) -> Messages:
    """Return the `messages` of a row that does not have both a prompt and a completion."""
    if messages is None and _is_blank(completion):
        raise Unusable.because(_EMPTY, origin)
    if messages is None:
        raise UserError(f"{origin}: `completion` needs a `prompt`")
    if isinstance(messages, list) and {"role": "assistant"} in messages:
        raise Unusable.because(_EMPTY, origin, "an assistant's message is null")
    if not is_chat(messages):
        raise UserError(
            f"{origin}: `messages` must be a list of objects with `role` and `content`, "
            f"not {messages!r:.80}"
        )
    if isinstance(completion, str) and completion.strip():
        completion = [{"role": "assistant", "content": completion}]
    # Beside messages that await the assistant, a completion is the reply, and not a copy of it.
    if is_chat(completion) and messages[-1]["role"].strip().lower() != "assistant":
        return messages + completion
    return messages


def _chat_turns(
    messages: Messages, tokenizer: Tokenizer, options: ChatOptions, limit: int | None, origin: str
) -> Iterator[_Turn]:
    """Yield each trained message's prompt, as inference would render it, and its response."""
    options = options._replace(may_continue=False)
    context = EncodedChat()
    standard = [for_template(message, False, origin) for message in messages]
    # Nothing comes before the first message, so it can only be context.
    for index in range(1, len(messages)):
        message = standard[index]
        if not is_trained(message, origin):
            continue
        if not (message["content"].strip() or {"tool_calls", "reasoning_content"} & set(message)):
            raise Unusable.because(_EMPTY, origin, f"message {index + 1} has no text and no call")
        next_role = standard[index + 1]["role"] if index + 1 < len(messages) else None
        context = tokenizer.encode_next_chat(messages[:index], origin, options, limit, context)
        response = tokenizer.encode_last_message(messages[: index + 1], origin, options, next_role)
        yield context.ids, response
