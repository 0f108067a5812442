"""What differs between vLLM (as of 0.35.0) and SGLang (as of 1.0.1): routes, fields and errors."""

import base64
import contextlib
import io
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from http import HTTPStatus
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.inference.engine import Completion, Request
from megatron_rl.inference.servers.http import Refused, Server, ServerError, TryAgain
from megatron_rl.inference.servers.keys import Key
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


@dataclass(frozen=True)
class Rendezvous:
    """Where the servers' workers meet the loader rank, which is rank 0 among them."""

    master_address: str
    master_port: int
    world_size: int
    name: str
    timeout: float

    def for_server(self, rank_offset: int) -> dict[str, Any]:
        place = {"master_address": self.master_address, "master_port": self.master_port}
        return place | {"world_size": self.world_size, "rank_offset": rank_offset}


class Sampled(NamedTuple):
    """A server's reply."""

    completion: Completion
    labels: set[str]
    """Those of the weights that sampled it. Older servers name none."""


class Dialect(Protocol):
    """Weights go to a server with a label, which it repeats in each reply until it restarts."""

    untempered_remedy: str
    keys: tuple[Key, ...]

    async def check(self, server: Server) -> None:
        """Raise unless the server is of this kind, and will take weights with our keys."""

    async def context_length(self, server: Server, max_new_tokens: int) -> int:
        """The longest sample, when a response may have that many tokens."""

    async def complete(self, server: Server, request: Request) -> Sampled: ...

    async def label(self, server: Server) -> str: ...

    async def pause(self, server: Server) -> None:
        """Running requests keep their tokens and lose their cache, which is computed again."""

    async def resume(self, server: Server) -> None: ...

    async def sleep(self, server: Server) -> None:
        """Give the device's memory up, and with it the weights."""

    async def wake(self, server: Server) -> None: ...

    async def close_abandoned_update(self, server: Server) -> None:
        """A trainer that was killed within a sync has left one open."""

    async def load_from_disk(self, server: Server, folder: str, label: str) -> None: ...

    async def workers(self, server: Server) -> int: ...

    def open_group(self, rendezvous: Rendezvous) -> WeightGroup: ...

    async def join_group(
        self, server: Server, rendezvous: Rendezvous, rank_offset: int
    ) -> None: ...

    async def begin_update(self, server: Server) -> None: ...

    async def receive(
        self, server: Server, rendezvous: Rendezvous, bucket: list[Listed], label: str
    ) -> None: ...

    async def end_update(self, server: Server, label: str) -> None: ...


class Vllm:
    untempered_remedy = "start vLLM with --logprobs-mode processed_logprobs"
    # vLLM has one key, and asks for it under /v1 alone. A proxy may want it everywhere.
    KEY = Key("VLLM_API_KEY", "--api-key")
    keys: tuple[Key, ...] = (KEY,)
    MASK_FLAG = "--return-sampling-mask"
    # vLLM's stand-in for minus infinity.
    LOWEST_LOGPROB = -9999.0

    async def check(self, server: Server) -> None:
        await server.ask(self.KEY, "/v1/models")
        try:
            await self.workers(server)
        except Refused as error:
            raise UserError(
                f"{error}. To take weights, vLLM must run with VLLM_SERVER_DEV_MODE=1"
            ) from error

    async def context_length(self, server: Server, max_new_tokens: int) -> int:
        return await server.ask(
            self.KEY, "/v1/models", read=lambda reply: reply["data"][0]["max_model_len"]
        )

    async def complete(self, server: Server, request: Request) -> Sampled:
        def read(reply: Any) -> Sampled:
            choice = reply["choices"][0]
            if choice["finish_reason"] not in ("stop", "length"):
                raise TryAgain(f"the request ended with `{choice['finish_reason']}`")
            sets = routes = None
            if request.wants_mask:
                sets = _needed(choice, "sampling_mask", server, MASKS, self.MASK_FLAG)
                logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
            else:
                logprobs = choice["logprobs"]["token_logprobs"]
            if request.routes:
                encoded = _needed(choice, "routed_experts", server, ROUTES, ROUTES_FLAG)
                routes = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
            known = [None if each == self.LOWEST_LOGPROB else each for each in logprobs]
            return _sampled(request, choice["token_ids"], known, sets, routes, choice)

        settings = _plain(request) | {"max_tokens": request.max_new_tokens, "seed": request.seed}
        if request.temperature == 0 and (request.top_p < 1 or request.top_k):
            settings |= {"temperature": 1.0, "top_k": 1}  # a server that reports masks refuses 0
        ids, settings["logprobs"] = request.ids.tolist(), 0
        if request.wants_mask:  # which only this route reports
            body = {"token_ids": ids, "sampling_params": settings}
            return await server.ask(self.KEY, "/inference/v1/generate", body, read)
        wanted = {"return_token_ids": True, "return_weight_versions": True}
        return await server.ask(
            self.KEY, "/v1/completions", settings | wanted | {"prompt": ids}, read
        )

    async def label(self, server: Server) -> str:
        return await server.ask(self.KEY, "/weight_info", read=itemgetter("weight_version"))

    async def pause(self, server: Server) -> None:
        await server.ask(self.KEY, "/pause?mode=keep&clear_cache=true", {})

    async def resume(self, server: Server) -> None:
        await server.ask(self.KEY, "/resume", {})

    async def sleep(self, server: Server) -> None:
        await server.ask(self.KEY, "/sleep?level=2", {})

    async def wake(self, server: Server) -> None:
        await server.ask(self.KEY, "/wake_up", {})

    async def close_abandoned_update(self, server: Server) -> None:
        question = {"method": "has_incomplete_weight_update"}
        if "True" in await server.ask(self.KEY, "/collective_rpc", question, itemgetter("results")):
            # Either way it ends closed: vLLM closes an update that fails, even in finishing.
            with contextlib.suppress(ServerError):
                await server.ask(self.KEY, "/finish_weight_update", {})

    async def load_from_disk(self, server: Server, folder: str, label: str) -> None:
        # The label goes first, so that a restart between the two cannot leave it on old weights.
        await server.ask(self.KEY, "/update_weight_version", {"new_version": label})
        call = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        await server.ask(self.KEY, "/collective_rpc", call)

    async def workers(self, server: Server) -> int:
        return await server.ask(self.KEY, "/get_world_size", read=itemgetter("world_size"))

    def open_group(self, rendezvous: Rendezvous) -> WeightGroup:
        """vLLM's workers speak NCCL through a wrapper of their own, so this side must too."""
        try:
            from vllm.distributed.weight_transfer.nccl_common import trainer_init
        except ImportError as error:
            raise UserError(
                "server.weight_sync: collective needs the servers' vLLM installed beside the "
                f"trainer ({error}); `disk` does not"
            ) from error
        communicator = trainer_init(rendezvous.for_server(0))
        return WeightGroup(lambda tensor: communicator.broadcast(tensor, 0), communicator.destroy)

    async def join_group(self, server: Server, rendezvous: Rendezvous, rank_offset: int) -> None:
        body = {"init_info": rendezvous.for_server(rank_offset)}
        await server.ask(self.KEY, "/init_weight_transfer_engine", body)

    async def begin_update(self, server: Server) -> None:
        await server.ask(self.KEY, "/start_weight_update", {})

    async def receive(
        self, server: Server, rendezvous: Rendezvous, bucket: list[Listed], label: str
    ) -> None:
        body = {"update_info": _listing(bucket, "dtype_names")}
        await server.ask(self.KEY, "/update_weights", body)

    async def end_update(self, server: Server, label: str) -> None:
        await server.ask(self.KEY, "/finish_weight_update", {"weight_version": label})


class Sglang:
    """It flushes its prefix cache by itself after each update."""

    untempered_remedy = "start SGLang without SGLANG_RETURN_ORIGINAL_LOGPROB"
    KEY = Key("SGLANG_API_KEY", "--api-key")
    ADMIN_KEY = Key("SGLANG_ADMIN_API_KEY", "--admin-api-key")
    keys: tuple[Key, ...] = (KEY, ADMIN_KEY)

    async def check(self, server: Server) -> None:
        await self.label(server)
        # SGLang judges the key before the method, so a GET tries the key and changes nothing.
        try:
            await server.ask(self.ADMIN_KEY, "/update_weights_from_disk")
        except Refused as error:
            if error.status != HTTPStatus.METHOD_NOT_ALLOWED:
                raise

    async def context_length(self, server: Server, max_new_tokens: int) -> int:
        def read(info: Any) -> int:
            return min(
                info["max_req_len"],
                info["max_req_input_len"] + max_new_tokens,
                # Within the last two pages of its cache, it cuts a response short without a word.
                info["max_total_num_tokens"] - 2 * info["page_size"],
            )

        return await server.ask(self.KEY, "/server_info", read=read)

    async def complete(self, server: Server, request: Request) -> Sampled:
        """SGLang also stops at the EOS of config.json, even a stale one. It is asked to go on."""
        parts, ids, rest = list[Sampled](), list[int](), request
        while True:
            part, ended_on = await self._complete(server, rest)
            parts, ids = [*parts, part], ids + part.completion.ids
            is_early = isinstance(ended_on, int) and ended_on not in request.stop_ids
            if not (is_early and request.stop_ids) or len(ids) == request.max_new_tokens:
                return _joined(parts)
            rest = replace(
                request,
                ids=np.concatenate([request.ids, ids]),
                max_new_tokens=request.max_new_tokens - len(ids),
                seed=(request.seed + len(ids)) % 2**31,
            )

    async def _complete(self, server: Server, request: Request) -> tuple[Sampled, Any]:
        """With the token or the string that ended it."""

        def read(reply: Any) -> tuple[Sampled, Any]:
            details = reply["meta_info"]
            ending = details["finish_reason"]
            if ending["type"] not in ("stop", "length"):
                raise TryAgain(
                    f"the request ended with `{ending['type']}`: {ending.get('message')}"
                )
            rows = details["output_token_logprobs"]
            ids, logprobs = [row[1] for row in rows], [row[0] for row in rows]
            sets = routes = None
            if request.wants_mask:  # the plain logprobs are over the whole vocabulary
                remedy = "a version that has `return_sampling_mask`"
                sets = _needed(details, "output_token_sampling_mask", server, MASKS, remedy)
                logprobs = details["output_token_sampling_logprobs"]
            if request.routes:
                encoded = _needed(details, "routed_experts", server, ROUTES, ROUTES_FLAG)
                routes = np.frombuffer(base64.b64decode(encoded), np.int32)
            return _sampled(request, ids, logprobs, sets, routes, details), ending.get("matched")

        settings = _plain(request) | {
            "max_new_tokens": request.max_new_tokens,
            "sampling_seed": request.seed,
        }
        ids = request.ids.tolist()
        body = {"input_ids": ids, "sampling_params": settings, "return_logprob": True}
        wanted = {
            "return_sampling_mask": request.wants_mask,
            "return_routed_experts": request.routes,
        }
        body |= {name: True for name in wanted if wanted[name]}
        return await server.ask(self.KEY, "/generate", body, read)

    async def label(self, server: Server) -> str:
        return await server.ask(self.KEY, "/model_info", read=itemgetter("weight_version"))

    async def pause(self, server: Server) -> None:
        await server.ask(self.ADMIN_KEY, "/pause_generation", {"mode": "retract"})

    async def resume(self, server: Server) -> None:
        await server.ask(self.ADMIN_KEY, "/continue_generation", {})

    async def sleep(self, server: Server) -> None:
        await server.ask(self.ADMIN_KEY, "/release_memory_occupation", {})

    async def wake(self, server: Server) -> None:
        await server.ask(self.ADMIN_KEY, "/resume_memory_occupation", {})

    async def close_abandoned_update(self, server: Server) -> None:
        with contextlib.suppress(Refused):  # none is open
            await server.ask(self.ADMIN_KEY, "/end_weight_update", {})

    async def load_from_disk(self, server: Server, folder: str, label: str) -> None:
        body = {"model_path": folder, "weight_version": label}
        await server.ask(self.ADMIN_KEY, "/update_weights_from_disk", body)

    async def workers(self, server: Server) -> int:
        info = await server.ask(self.KEY, "/server_info")
        # A worker takes its rank in the group from its tensor-parallel rank alone.
        if info["pp_size"] > 1 or info["dp_size"] > 1:
            raise UserError(
                f"{server.url} has pipeline or data parallelism: use server.weight_sync: disk"
            )
        return info["tp_size"]

    def open_group(self, rendezvous: Rendezvous) -> WeightGroup:
        """A second world, with the keys that SGLang's workers look for. torch has no public way."""
        name: Any = rendezvous.name
        size, timeout = rendezvous.world_size, timedelta(seconds=rendezvous.timeout)
        store = dist.TCPStore(
            rendezvous.master_address, rendezvous.master_port, size, True, timeout
        )
        group: Any
        with _default_group_unbound():
            group, _ = distributed_c10d._new_process_group_helper(
                size,
                0,
                [],
                dist.Backend(_backend()),
                dist.PrefixStore(name, store),
                name,
                timeout=timeout,
            )
        distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
        return WeightGroup(
            lambda tensor: dist.broadcast(tensor, 0, group),
            lambda: dist.destroy_process_group(group),
        )

    async def join_group(self, server: Server, rendezvous: Rendezvous, rank_offset: int) -> None:
        body = rendezvous.for_server(rank_offset) | {
            "group_name": rendezvous.name,
            "backend": _backend(),
        }
        await server.ask(self.ADMIN_KEY, "/init_weights_update_group", body)

    async def begin_update(self, server: Server) -> None:
        await server.ask(self.ADMIN_KEY, "/begin_weight_update", {})

    async def receive(
        self, server: Server, rendezvous: Rendezvous, bucket: list[Listed], label: str
    ) -> None:
        body = _listing(bucket, "dtypes") | {"group_name": rendezvous.name, "weight_version": label}
        await server.ask(self.ADMIN_KEY, "/update_weights_from_distributed", body)

    async def end_update(self, server: Server, label: str) -> None:
        await server.ask(self.ADMIN_KEY, "/end_weight_update", {})


DIALECTS: dict[str, Dialect] = {"vllm": Vllm(), "sglang": Sglang()}


def _plain(request: Request) -> dict[str, Any]:
    """Everything is spelt out, since a server takes its defaults from the model's own files."""
    top_k = request.top_k or (TOP_K_FOR_MASKS if request.top_p < 1 else -1)
    limits = {"top_p": request.top_p, "top_k": top_k, "min_p": 0.0, "repetition_penalty": 1.0}
    penalties = {"presence_penalty": 0.0, "frequency_penalty": 0.0}
    ends: dict[str, Any] = {"stop_token_ids": list(request.stop_ids)}
    if request.stop:  # which may be a special token, such as </tool_call>
        ends |= {"stop": list(request.stop), "skip_special_tokens": False}
        ends |= {"spaces_between_special_tokens": False}
    return limits | penalties | ends | {"temperature": request.temperature}


def _needed(reply: Any, field: str, server: Server, what: str, remedy: str) -> Any:
    if not reply.get(field):
        raise UserError(f"{server.url} does not report {what}: start it with {remedy}")
    return reply[field]


def _sampled(
    request: Request,
    ids: list[int],
    logprobs: list[float | None],
    sets: list[list[int]] | None,
    routes: np.ndarray | None,
    reply: Any,
) -> Sampled:
    if not ids or len(ids) != len(logprobs):
        raise TryAgain(f"the reply has {len(ids)} tokens and {len(logprobs)} logprobs")
    if routes is not None and (shape := request.routes):
        positions = len(request.ids) + len(ids) - 1
        routes = routes.reshape(-1, shape.layers, shape.choices)[:positions].astype(shape.dtype)
    completion = Completion(
        ids,
        [math.nan if each is None else each for each in logprobs],
        sampling_mask=None if sets is None else SamplingMask.of(sets),
        routed_experts=routes,
    )
    return Sampled(completion, {span["version"] for span in reply.get("weight_versions") or ()})


def _joined(parts: list[Sampled]) -> Sampled:
    """Each continued the one before, so the last one's routes cover all."""
    completions = [part.completion for part in parts]
    masks = [each.sampling_mask for each in completions if each.sampling_mask is not None]
    whole = replace(
        completions[-1],
        ids=[token for each in completions for token in each.ids],
        logprobs=[logprob for each in completions for logprob in each.logprobs],
        sampling_mask=SamplingMask.joined(masks) if masks else None,
    )
    return Sampled(whole, {label for part in parts for label in part.labels})


def _listing(bucket: list[Listed], dtype_field: str) -> dict[str, Any]:
    return dict(zip(("names", dtype_field, "shapes"), zip(*bucket, strict=True), strict=True))


@contextlib.contextmanager
def _default_group_unbound() -> Iterator[None]:
    """torch splits new groups off a default group that has a device, and servers are not in it."""
    world: Any = dist.group.WORLD
    device, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = device


def _backend() -> str:
    return "nccl" if torch.cuda.is_available() else "gloo"
