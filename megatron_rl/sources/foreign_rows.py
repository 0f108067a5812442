"""Converting other trainers' rows to ours: slime's, miles's and SkyRL's rollouts, and SFT rows."""

from typing import Any

from megatron_rl.data.columns import CONTEXT_COLUMNS, refuse_media, respellings
from megatron_rl.data.files.text import Row
from megatron_rl.runtime.errors import UserError
from megatron_rl.sources.rollout_rows import STORED
from megatron_rl.sources.sft_formats import ALPACA_COLUMNS, SHAREGPT_COLUMNS, with_standard_text

_KNOWN_COLUMNS = (
    *("prompt", "response", "messages", "completion"),
    *STORED,
    *SHAREGPT_COLUMNS,
    *ALPACA_COLUMNS,
    *CONTEXT_COLUMNS,
)
_SKYRL_COLUMNS = {
    "prompt_token_ids": "prompt_ids",
    "response_ids": "response_ids",
    "rewards": "reward",
    "loss_masks": "loss_mask",
    "stop_reasons": "finish_reason",
    "rollout_logprobs": "rollout_logprobs",
    "trajectory_ids": "trajectory_id",
    "is_last_step": "is_last_step",
}


def standard_rows(row: Row, reward_key: str | None) -> list[Row]:
    """Convert a row of any format that we read. The row's own fields say which format it is."""
    if names := respellings(row.fields, _KNOWN_COLUMNS):
        row = Row({names.get(name, name): cell for name, cell in row.fields.items()}, row.origin)
    refuse_media(row)
    if "prompt_token_ids" in row.fields and "rewards" in row.fields:
        rows = _from_skyrl(row)
    elif "tokens" in row.fields and "response_length" in row.fields:
        rows = [_from_slime(row)]
    else:
        rows = [with_standard_text(row)]
    for each in rows:
        if isinstance(each.fields.get("reward"), dict):
            each.fields.setdefault("rewards", each.fields["reward"])
            each.fields["reward"] = _chosen_reward(each, reward_key)
    return rows


def _from_slime(row: Row) -> Row:
    fields = row.fields
    tokens, length = fields["tokens"], fields["response_length"]
    if (
        not isinstance(tokens, list)
        or not isinstance(length, int)
        or not 0 <= length <= len(tokens)
    ):
        raise UserError(f"{row.origin}: `tokens` must be a list of at least `response_length` ids")
    status = str(fields.get("status") or "completed").lower()
    finished = status in ("completed", "truncated")
    converted = {
        "prompt_ids": tokens[: len(tokens) - length],
        "response_ids": tokens[len(tokens) - length :],
        # An aborted or failed sample says nothing of the policy, so it stays out of the baseline.
        "reward": fields.get("reward") if finished else None,
        "rollout_logprobs": fields.get("rollout_log_probs"),
        "finish_reason": "length" if status == "truncated" else "stop",
        "group_id": fields.get("group_index"),
    }
    if fields.get("rollout_routed_experts") is not None:
        converted["routed_experts"] = fields["rollout_routed_experts"]
    same = {name: fields.get(name) for name in ("loss_mask", "remove_sample", "metadata")}
    return Row(converted | same, row.origin)


def _from_skyrl(row: Row) -> list[Row]:
    lists = {name: row.fields[name] for name in _SKYRL_COLUMNS if row.fields.get(name) is not None}
    lengths = {
        name: len(values) if isinstance(values, list) else None for name, values in lists.items()
    }
    if len(set(lengths.values())) != 1 or None in lengths.values():
        raise UserError(
            f"{row.origin}: a GeneratorOutput needs lists of one length, and has {lengths}"
        )
    rows, episode = [], 0
    for number, values in enumerate(zip(*lists.values(), strict=True), 1):
        fields = dict(zip(map(_SKYRL_COLUMNS.__getitem__, lists), values, strict=True))
        name = fields.pop("trajectory_id", None)
        if isinstance(name, dict):
            fields["group_id"] = name.get("instance_id")
        elif name is not None:
            fields["group_id"] = str(name).rpartition("_")[0] or name
        elif not all(lists.get("is_last_step", [])):
            raise UserError(f"{row.origin}: a step-wise GeneratorOutput needs trajectory_ids")
        fields["trajectory_id"] = f"{row.origin} episode {episode}"
        episode += bool(fields.pop("is_last_step", True))
        if isinstance(rewards := fields.get("reward"), list) and all(
            isinstance(r, int | float) for r in rewards
        ):
            fields["reward"] = sum(rewards)
        rows.append(Row(fields, f"{row.origin}, sample {number}"))
    return rows


def _chosen_reward(row: Row, key: str | None) -> Any:
    rewards = row.fields["reward"]
    if key is None and len(rewards) == 1:
        (key,) = rewards
    if key not in rewards:
        raise UserError(
            f"{row.origin}: the reward is a dictionary of {', '.join(map(str, rewards))}: "
            "set rollout.reward_key to the one that counts"
        )
    return rewards[key]
