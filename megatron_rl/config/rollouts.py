"""The config sections that say where rollouts come from: `rollout` and `server`."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from megatron_rl.config.hooks import Hook
from megatron_rl.config.prompts import SourceSetting
from megatron_rl.config.section import Seconds, Section
from megatron_rl.config.tools import Factories, Toolkit, Tools
from megatron_rl.runtime.errors import UserError


def _refuse_greedy(temperature: float) -> float:
    if temperature <= 0:
        raise ValueError("must be above 0, since greedy decoding has no probabilities to train on")
    return temperature


def _off_as_none(top_k: Any) -> Any:
    """Read 0 and -1 as "no limit", which is how other libraries turn top-k off."""
    return None if top_k in (0, -1, "0", "-1") else top_k


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def server_root(url: str) -> str:
    """Return a server's URL without the trailing `/v1` that OpenAI clients use.

    Raises:
        ValueError: The text is not an HTTP or HTTPS URL.
    """
    if not re.fullmatch(r"https?://[^/\s]+(/\S*)?", url):
        raise ValueError(f"`{url}` must look like http://host:port")
    return url.rstrip("/").removesuffix("/v1")


class RolloutConfig(Section):
    """The `rollout` section, which says how a step's episodes are sampled or read, and filtered."""

    source: Literal["embedded", "vllm", "sglang", "file"] = "embedded"
    """`rollout.source` chooses where rollouts come from. `embedded` samples inside the trainer's
    own processes. `vllm` and `sglang` sample on [inference servers](servers.md). `file` reads
    finished rollouts, SFT examples or preference pairs from `rollout.path`.
    """
    urls: list[Annotated[str, AfterValidator(server_root)]] = Field(default_factory=list)
    """`rollout.urls` lists the inference servers that are already running, such as
    `http://node7:8000`. It applies when `rollout.source` is `vllm` or `sglang`. If the list is
    empty, the run starts its own servers.
    """
    path: SourceSetting = None
    """`rollout.path` names the finished rollouts or SFT examples to train on: a file, a folder, a
    glob or a Hugging Face dataset. It is required with `rollout.source: file`, and refused
    otherwise.
    """
    shuffle: bool = False
    """`rollout.shuffle` chooses whether the groups within each file of `rollout.path` are taken in
    a new random order on each pass. It applies only with `rollout.source: file`. Prompts are
    shuffled by `data.shuffle` instead.
    """
    reward_key: str | None = None
    """`rollout.reward_key` names the entry to train on when the rewards in a rollout file are
    dictionaries. It applies with `rollout.source: file`, and can stay `null` if rewards are plain
    numbers.
    """
    groups_per_step: PositiveInt = 8
    """`rollout.groups_per_step` is the number of prompts in one training step. Each prompt gives
    one group of episodes. Groups are counted before `rollout.filters` drops any.
    """
    group_size: PositiveInt = 8
    """`rollout.group_size` is the number of episodes that are sampled for each prompt, which TRL
    calls `num_generations`. It must be at least 2 if `advantage.estimator` compares a prompt's
    rewards, as `grpo` does.
    """
    max_new_tokens: PositiveInt = 256
    """`rollout.max_new_tokens` is the largest number of tokens that the model may sample in one
    response. In a multi-turn episode, the limit applies to each turn.
    """
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = Field(
        default_factory=list
    )
    """`rollout.stop` lists strings that end a response, in addition to the model's stop tokens. The
    string stays in the response, and so does the rest of the token that completes it.
    """
    temperature: Annotated[float, AfterValidator(_refuse_greedy)] = 1.0
    """`rollout.temperature` is the number by which the logits are divided, both when sampling and
    when the trainer computes logprobs. It must be above 0. Evaluations use `eval.temperature`
    instead.
    """
    top_p: float = Field(default=1.0, gt=0, le=1)
    """`rollout.top_p` limits sampling to the most likely tokens whose probabilities add up to this
    value, and 1 means no limit. The trainer then [normalizes each token's
    probability](algorithms.md#sampling-masks) over the same candidates that the sampler had.
    """
    top_k: Annotated[PositiveInt | None, BeforeValidator(_off_as_none)] = None
    """`rollout.top_k` limits sampling to this many of the most likely tokens. `null`, 0 and -1 mean
    no limit. The trainer then [normalizes each token's probability](algorithms.md#sampling-masks)
    over the same candidates that the sampler had.
    """
    replay_routing: bool = False
    """`rollout.replay_routing` makes the trainer send each token of a mixture-of-experts model to
    [the experts that the sampler chose](algorithms.md#replaying-routes) for it. With `false`, the
    trainer's router chooses for itself.
    """
    environment: Hook | None = None
    """`rollout.environment` names a class with `reset` and `step` methods that plays multi-turn
    episodes with the model, as `module:Class` or `file.py:Class`. It cannot be combined with
    `rollout.agent`. Without either, and without tools, an episode is a single response.
    """
    tools: Tools = Field(default_factory=list)
    """`rollout.tools` lists [functions that the model may call](tools.md), as `module:function` or
    `file.py:function`. They are written as for TRL. The model gets their results, and the episode
    ends with the first response that calls none.
    """
    environment_factory: Factories | None = None
    """`rollout.environment_factory` names a class or a function that returns [an environment whose
    methods are tools](tools.md#environments), as in TRL. It may also map names to several, of which
    each row picks one in its column "environment". It can be combined with `rollout.tools`.
    """
    max_completion_tokens: PositiveInt | None = None
    """`rollout.max_completion_tokens` is the largest number of tokens after the prompt in an
    episode with `rollout.tools` or `rollout.environment_factory`, counting all turns and tool
    results. TRL calls it `max_completion_length`. With `null`, the model's context is the limit.
    """
    max_turns: PositiveInt = 8
    """`rollout.max_turns` is the largest number of model responses in one episode with tools or
    `rollout.environment`. An episode that reaches it ends with the exit status `MaxTurnsReached`.
    """
    agent: Hook | None = None
    """`rollout.agent` names [a function that plays an episode](agents.md) by calling the model
    through an OpenAI or Anthropic client, as `module:function` or `file.py:function`. It cannot be
    combined with `rollout.environment`. `null` means no agent.
    """
    agent_host: str = "127.0.0.1"
    """`rollout.agent_host` is the address on which the run listens for the model calls of
    `rollout.agent`. The default accepts only calls from the same machine. Use `0.0.0.0` if part of
    the agent runs on another machine.
    """
    hook_timeout: Seconds = 300.0
    """`rollout.hook_timeout` is the time limit, in seconds, for one call into your code: a filter,
    an advantage function, a tool, or a method of an environment. It also limits the import of your
    code, and the time that a reward function may take to score one group. A reward function's limit
    for a whole step follows from the pace at which the run has measured it to score.
    """
    episode_timeout: Seconds = 3600.0
    """`rollout.episode_timeout` is the time limit, in seconds, for one whole episode. An episode
    that exceeds it gets the exit status `Timeout`, has no reward, and is not trained on.
    """
    max_concurrent_episodes: PositiveInt = 1024
    """`rollout.max_concurrent_episodes` is the largest number of episodes that run at the same
    time. Further episodes wait until one ends.
    """
    filters: list[Hook] = Field(default_factory=list)
    """`rollout.filters` lists functions that drop or mask a group's samples before advantages are
    computed. They run in the order given. Each is a built-in name such as `mask_truncated`, a
    `module:function` or a `file.py:function`. Write `{name: {option: value}}` to pass options.
    """
    refill_rounds: NonNegativeInt = 0
    """`rollout.refill_rounds` is the number of times that a step may take new prompts to replace
    the groups that `rollout.filters` dropped. The step then trains on the groups that it has. At 0,
    dropped groups are not replaced.
    """
    max_empty_steps: PositiveInt = 10
    """`rollout.max_empty_steps` is the number of consecutive steps with nothing to train on after
    which the run stops with an error. A step is empty, for example, if `rollout.filters` drops all
    its groups.
    """
    max_staleness: NonNegativeInt = 0
    """`rollout.max_staleness` is the number of steps by which the weights that sampled a rollout
    may be older than the trainer's. At 0, sampling and training take turns. Above 0, later steps'
    rollouts are made while the trainer trains, which `rollout.source: embedded` cannot do. See also
    `off_policy_correction.tis_ratio_type`.
    """
    save: bool = False
    """`rollout.save` chooses whether each step's rollouts are written to `rollouts/` in
    `output_dir`. They are saved as they were before `rollout.filters` ran.
    """

    @model_validator(mode="after")
    def _pickle_the_tools_together(self) -> Self:
        if sum(hook.given is not None for hook in self.toolkit.hooks) > 1:
            toolkit = self.toolkit.pickled_together()
            factories = toolkit.factories.get(None) or toolkit.factories or None
            vars(self).update(tools=toolkit.tools, environment_factory=factories)  # It is frozen.
        return self

    def longest_prompt_within(self, context: int) -> int:
        """Return the most prompt tokens that leave room for a full response in this context.

        Raises:
            UserError: A response alone could fill the context.
        """
        if self.max_new_tokens >= context:
            raise UserError(
                f"rollout.max_new_tokens is {self.max_new_tokens}, which leaves no room "
                f"for a prompt in a context of {context}"
            )
        return context - self.max_new_tokens

    @property
    def toolkit(self) -> Toolkit:
        """Return `tools` and `environment_factory` as one object."""
        factory = self.environment_factory
        if isinstance(factory, Hook):
            return Toolkit(self.tools, {None: factory})
        return Toolkit(self.tools, dict((factory or {}).items()))

    @property
    def has_tools(self) -> bool:
        """Return whether episodes are played with `tools` or an `environment_factory`."""
        return bool(self.tools or self.environment_factory)

    @property
    def has_turns(self) -> bool:
        """Return whether an episode can have several turns."""
        return self.may_reward or self.has_tools

    @property
    def may_reward(self) -> bool:
        """Return whether an environment or an agent plays the episodes, and may reward them."""
        return bool(self.environment or self.agent or self.environment_factory)

    @property
    def has_user_filters(self) -> bool:
        """Return whether `rollout.filters` names any function that is not built in."""
        return any(":" in hook.name for hook in self.filters)

    @property
    def truncates(self) -> bool:
        """Return whether top-p or top-k restricts sampling to a part of the vocabulary."""
        return self.top_p < 1 or self.top_k is not None


def _split_command(command: Any) -> Any:
    return shlex.split(command) if isinstance(command, str) else command


class ServerConfig(Section):
    """The `server` section, which says how vLLM or SGLang servers are started and called."""

    weight_sync: Literal["disk", "collective"] = "disk"
    """`server.weight_sync` chooses how updated weights reach the inference servers. `disk` writes
    them under `output_dir`, which the servers must be able to read. `collective` broadcasts them
    over NCCL, which is faster.
    """
    quantization: Literal["fp8"] | None = None
    """`server.quantization` sets the format in which inference servers get their matrices. `fp8`
    is block FP8, which halves a weight sync and the servers' weights, and `null` is the trainer's
    dtype. Training is not quantized. With `fp8`, servers that the run does not start itself must be
    started from a block-FP8 model.
    """
    concurrency: PositiveInt = 256
    """`server.concurrency` is the largest number of requests that are in flight to each inference
    server at once. It also applies to a server named in `distillation.teacher`.
    """
    timeout: Seconds = 600.0
    """`server.timeout` is the time limit, in seconds, for one request to an inference server. It
    also applies to a server named in `distillation.teacher`.
    """
    retries: NonNegativeInt = 3
    """`server.retries` is the number of times that a request to an inference server is repeated
    after a timeout, a lost connection, a server error or an abort. At 0, no request is repeated.
    """
    command: Annotated[list[str] | None, BeforeValidator(_split_command)] = None
    """`server.command` is the command with which the run starts an inference server, as a string or
    a list of arguments. `null` runs `vllm serve`, or SGLang with the trainer's Python, as
    `rollout.source` says. It applies only if `rollout.urls` is empty.
    """
    devices: list[NonNegativeInt] | None = None
    """`server.devices` lists the GPUs for the inference servers that the run starts, numbered as
    the trainer sees them. `null` makes the servers share the trainer's GPUs. It applies only if
    `rollout.urls` is empty.
    """
    tensor_parallel: PositiveInt = 1
    """`server.tensor_parallel` is the number of GPUs for each inference server that the run starts.
    It must divide the number of `server.devices`, and applies only if `rollout.urls` is empty.
    """
