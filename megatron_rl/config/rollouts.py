"""The settings that decide where rollouts come from: sampling, files and servers."""

import re
import shlex
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
)

from megatron_rl.config.hooks import Hook
from megatron_rl.config.prompts import SourceSetting
from megatron_rl.config.section import Seconds, Section


def _refuse_greedy(temperature: float) -> float:
    if temperature <= 0:
        raise ValueError("must be above 0, since greedy decoding has no probabilities to train on")
    return temperature


def _off_as_none(top_k: Any) -> Any:
    """Other libraries spell it so."""
    return None if top_k in (0, -1, "0", "-1") else top_k


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def server_root(url: str) -> str:
    """Check a server's URL, and drop the `/v1` that OpenAI clients want at its end."""
    if not re.fullmatch(r"https?://[^/\s]+(/\S*)?", url):
        raise ValueError(f"`{url}` must look like http://host:port")
    return url.rstrip("/").removesuffix("/v1")


class RolloutConfig(Section):
    """Where each step's groups come from, and which of them are trained on."""

    source: Literal["embedded", "vllm", "sglang", "file"] = "embedded"
    """Sample within the trainer or on servers, or read finished rollouts."""
    urls: list[Annotated[str, AfterValidator(server_root)]] = Field(default_factory=list)
    """`vllm`, `sglang`: servers, such as http://node7:8000. With none, the run starts its own."""
    path: SourceSetting = None
    """`file`: a rollout file, folder or glob, or a Hugging Face dataset."""
    shuffle: bool = False
    """`file`: take each file's groups in a new random order on each pass."""
    reward_key: str | None = None
    """`file`: which entry counts, where a reward is a dictionary."""
    groups_per_step: PositiveInt = 8
    """Prompts a step, counted before filters."""
    group_size: PositiveInt = 8
    """Responses sampled for each prompt."""
    max_new_tokens: PositiveInt = 256
    """The longest response."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] = Field(
        default_factory=list
    )
    """Strings that end a response. They stay in it, with the rest of their last token."""
    temperature: Annotated[float, AfterValidator(_refuse_greedy)] = 1.0
    """Divides the logits, in sampling and in training alike."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest ids that add up to this. Training replays each token's set."""
    top_k: Annotated[PositiveInt | None, BeforeValidator(_off_as_none)] = None
    """Sample among this many ids at most, likewise."""
    replay_routing: bool = False
    """Send each position to the experts that it had in the sampler."""
    environment: Hook | None = None
    """A class with `reset` and `step`, as `module:Class` or `file.py:Class`."""
    max_turns: PositiveInt = 8
    """The longest episode in an environment."""
    agent: Hook | None = None
    """A function that calls an OpenAI client, as `module:function` or `file.py:function`."""
    agent_host: str = "127.0.0.1"
    """The address on which agents' calls are served. Open it for agents that run elsewhere."""
    hook_timeout: Seconds = 300.0
    """Seconds for a call of a reward, a filter or an environment's method, and for an import."""
    episode_timeout: Seconds = 3600.0
    """Seconds for one episode. It is then unscored, with the exit_status `Timeout`."""
    max_concurrent_episodes: PositiveInt = 1024
    """Further episodes wait until one ends."""
    filters: list[Hook] = Field(default_factory=list)
    """Built-in names, `module:function` or `file.py:function`, run in order."""
    refill_rounds: NonNegativeInt = 0
    """How many times a step may replace dropped groups with new ones."""
    max_empty_steps: PositiveInt = 10
    """This many steps in a row with nothing to train on fail the run."""
    max_staleness: NonNegativeInt = 0
    """Steps by which rollouts may trail the trainer. Above 0, they are made while it trains."""
    save: bool = False
    """Write each step's rollouts, before filters, to `rollouts/`."""

    @property
    def has_turns(self) -> bool:
        """Whether users' code plays the episodes, and may reward them itself."""
        return self.environment is not None or self.agent is not None

    @property
    def has_own_filters(self) -> bool:
        return any(":" in hook.name for hook in self.filters)

    @property
    def truncates(self) -> bool:
        """Whether the sampler draws from part of the vocabulary."""
        return self.top_p < 1 or self.top_k is not None


def _words(command: Any) -> Any:
    return shlex.split(command) if isinstance(command, str) else command


class ServerConfig(Section):
    """For `rollout.source: vllm` and `sglang`. With no `rollout.urls`, the run has its own."""

    weight_sync: Literal["disk", "collective"] = "disk"
    """Through `output_dir`, which the servers must see, or by a broadcast from the loader rank."""
    concurrency: PositiveInt = 256
    """Requests in flight to each server."""
    timeout: Seconds = 600.0
    """Seconds for one request."""
    retries: NonNegativeInt = 3
    """Further tries after a time-out, a lost connection, a server's error or an abort."""
    command: Annotated[list[str] | None, BeforeValidator(_words)] = None
    """Own servers: what starts one. By default `vllm serve`, or SGLang in this Python."""
    devices: list[NonNegativeInt] | None = None
    """Own servers: their GPUs, numbered as the trainer sees them. By default, the trainer's."""
    tensor_parallel: PositiveInt = 1
    """Own servers: how many of those devices each one takes."""
