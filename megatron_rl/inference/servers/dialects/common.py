"""What we ask of any kind of server, and the parts of requests and replies that all share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.inference.engine import Completion, Request
from megatron_rl.inference.servers.http import Server, TryAgain
from megatron_rl.inference.servers.keys import Key
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.runtime.errors import UserError

# Both servers report masks only under a top-k. Half of SGLang's limit leaves room for ties.
TOP_K_FOR_MASKS = 2048
MASKS = "sampling masks, which rollout.top_p and top_k need"
ROUTES = "experts' routes, which rollout.replay_routing needs"
ROUTES_FLAG = "--enable-return-routed-experts"


class Listed(NamedTuple):
    """What a server must know of a tensor to receive it."""

    name: str
    dtype: str
    shape: list[int]


class WeightGroup(NamedTuple):
    """The trainer's end of a broadcast to the servers."""

    broadcast: Callable[[Tensor], Any]
    close: Callable[[], Any]


class PendingGroup(NamedTuple):
    """A broadcast group that the servers have yet to join."""

    invitation: dict[str, Any]
    """The fields by which a request to `join_group` tells a server where to find the trainer."""
    connect: Callable[[], WeightGroup]
    """Blocks until every server has joined."""


@dataclass(frozen=True)
class Rendezvous:
    """Where the servers' workers meet the loader rank, which is rank 0 among them."""

    master_address: str
    master_port: int
    world_size: int
    name: str
    timeout: float
    nccl_library: str | None = None
    """The path of the NCCL library that the servers have loaded, if it is known."""


class Sampled(NamedTuple):
    """A server's reply."""

    completion: Completion
    labels: set[str]
    """Those of the weights that sampled it. Older servers name none."""


class Dialect(Protocol):
    """Weights go to a server with a label, which it repeats in each reply until it restarts."""

    untempered_remedy: str
    nccl_remedy: str
    """What to do when NCCL refuses to connect the trainer and the servers."""
    keys: tuple[Key, ...]

    async def check(self, server: Server) -> None:
        """Raise unless the server is of this kind, and will take weights with our keys."""

    async def context_length(self, server: Server, max_new_tokens: int) -> int:
        """The longest sample, when a response may have that many tokens."""

    async def complete(
        self, server: Server, request: Request, adapter: str | None = None
    ) -> Sampled: ...

    async def label(self, server: Server) -> str:
        """That of the weights which it has now."""

    async def pause(self, server: Server) -> None:
        """Running requests keep their tokens and lose their cache, which is computed again."""

    async def resume(self, server: Server) -> None: ...

    async def sleep(self, server: Server, keeps_weights: bool) -> None:
        """Give the device's memory up. Weights that an adapter will need wait on the host."""

    async def wake(self, server: Server) -> None: ...

    async def close_abandoned_update(self, server: Server) -> None:
        """A trainer that was killed within a sync has left one open."""

    async def load_from_disk(self, server: Server, folder: str, label: str) -> None: ...

    def adapter_options(self, lora: Lora, sleeps: bool = False) -> list[list[str]] | None:
        """What a server must be started with to take it. None if it cannot."""

    async def model_path(self, server: Server) -> str:
        """What it was started from."""

    async def takes_adapter(self, server: Server, lora: Lora) -> bool: ...

    async def load_adapter(self, server: Server, folder: str, label: str) -> str:
        """Returns the name that requests ask for it by."""

    async def unload_adapter(self, server: Server, name: str) -> None:
        """No request may be using it."""

    async def workers(self, server: Server) -> int:
        """How many ranks it takes in a broadcast's group."""

    def open_group(self, rendezvous: Rendezvous) -> PendingGroup:
        """Prepare the trainer's end of a broadcast group."""

    async def join_group(
        self, server: Server, invitation: dict[str, Any], rank_offset: int
    ) -> None:
        """Have the server's workers join the group, as the ranks from `rank_offset` on."""

    async def begin_update(self, server: Server) -> None: ...

    async def receive(
        self, server: Server, rendezvous: Rendezvous, bucket: list[Listed], label: str
    ) -> None: ...

    async def end_update(self, server: Server, label: str) -> None: ...


def sampling_settings(request: Request) -> dict[str, Any]:
    """Everything is spelt out, since a server takes its defaults from the model's own files."""
    top_k = request.top_k or (TOP_K_FOR_MASKS if request.top_p < 1 else -1)
    limits = {"top_p": request.top_p, "top_k": top_k, "min_p": 0.0, "repetition_penalty": 1.0}
    penalties = {"presence_penalty": 0.0, "frequency_penalty": 0.0}
    ends: dict[str, Any] = {"stop_token_ids": list(request.stop_ids)}
    if request.stop:  # which may be a special token, such as </tool_call>
        ends |= {"stop": list(request.stop), "skip_special_tokens": False}
        ends |= {"spaces_between_special_tokens": False}
    return limits | penalties | ends | {"temperature": request.temperature}


def needed(reply: Any, field: str, server: Server, what: str, remedy: str) -> Any:
    """A field that servers send only if started for it. Its absence names the remedy."""
    if not reply.get(field):
        raise UserError(f"{server.url} does not report {what}: start it with {remedy}")
    return reply[field]


def sampled_from(
    request: Request,
    ids: list[int],
    logprobs: list[float | None],
    sets: list[list[int]] | None,
    routes: np.ndarray | None,
    reply: Any,
) -> Sampled:
    """Put a reply's parts together. Routes are cut to [input positions, MoE layers, choices]."""
    if not ids or len(ids) != len(logprobs):
        raise TryAgain(f"the reply has {len(ids)} tokens and {len(logprobs)} logprobs")
    if routes is not None and (shape := request.routes):
        positions = len(request.ids) + len(ids) - 1
        routes = routes.reshape(-1, shape.dense_layers + shape.layers, shape.choices)
        routes = routes[:positions, shape.dense_layers :].astype(shape.dtype)
    completion = Completion(
        ids,
        [math.nan if each is None else each for each in logprobs],
        sampling_mask=None if sets is None else SamplingMask.of(sets),
        routed_experts=routes,
    )
    return Sampled(completion, {span["version"] for span in reply.get("weight_versions") or ()})


def listing(bucket: list[Listed], dtype_field: str) -> dict[str, Any]:
    """A bucket as three parallel lists. Servers differ only in what they call the dtypes."""
    return dict(zip(("names", dtype_field, "shapes"), zip(*bucket, strict=True), strict=True))
