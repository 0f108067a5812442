"""What differs between vLLM (as of 0.35.0) and SGLang (as of 1.0.1): routes, fields and errors."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from megatron_rl.errors import UserError
from megatron_rl.rollout.engines import Completion, Sampling
from megatron_rl.rollout.engines.http import Refused, Server, TryAgain

Broadcast = Callable[[Tensor], Any]
Bucket = list[tuple[str, Tensor]]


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


class Dialect(Protocol):
    untempered_remedy: str

    async def context_length(self, server: Server) -> int | None:
        """Also shows that the server is of this kind, and ready to take weights."""

    async def complete(
        self, server: Server, ids: list[int], sampling: Sampling, seed: int
    ) -> Completion: ...

    async def load_from_disk(self, server: Server, folder: str) -> None: ...

    async def workers(self, server: Server) -> int: ...

    def open_group(self, rendezvous: Rendezvous) -> Broadcast: ...

    async def join_group(
        self, server: Server, rendezvous: Rendezvous, rank_offset: int
    ) -> None: ...

    async def begin_update(self, server: Server) -> None: ...

    async def receive(self, server: Server, rendezvous: Rendezvous, bucket: Bucket) -> None: ...

    async def end_update(self, server: Server) -> None: ...


class Vllm:
    untempered_remedy = "start vLLM with --logprobs-mode processed_logprobs"
    # vLLM's stand-in for minus infinity.
    LOWEST_LOGPROB = -9999.0

    async def context_length(self, server: Server) -> int | None:
        length = await server.ask(
            "/v1/models", read=lambda reply: reply["data"][0]["max_model_len"]
        )
        try:
            await self.workers(server)
        except Refused as error:
            raise UserError(
                f"{error}. To take weights, vLLM must run with VLLM_SERVER_DEV_MODE=1"
            ) from error
        return length

    async def complete(
        self, server: Server, ids: list[int], sampling: Sampling, seed: int
    ) -> Completion:
        def read(reply: Any) -> Completion:
            choice = reply["choices"][0]
            if choice["finish_reason"] not in ("stop", "length"):
                raise TryAgain(f"the request ended with `{choice['finish_reason']}`")
            logprobs = choice["logprobs"]["token_logprobs"]
            known = [None if each == self.LOWEST_LOGPROB else each for each in logprobs]
            return _completion(choice["token_ids"], known)

        body = {
            "prompt": ids,
            "max_tokens": sampling.max_new_tokens,
            "logprobs": 0,
            "return_token_ids": True,
        }
        return await server.ask("/v1/completions", body | _plain(sampling) | {"seed": seed}, read)

    async def load_from_disk(self, server: Server, folder: str) -> None:
        await server.ask(
            "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        )
        await self._reset_cache(server)

    async def workers(self, server: Server) -> int:
        return await server.ask("/get_world_size", read=lambda reply: reply["world_size"])

    def open_group(self, rendezvous: Rendezvous) -> Broadcast:
        """vLLM's workers speak NCCL through a wrapper of their own, so this side must too."""
        try:
            from vllm.distributed.weight_transfer.nccl_common import trainer_init
        except ImportError as error:
            raise UserError(
                "server.weight_sync: collective needs the servers' vLLM installed beside the "
                f"trainer ({error}); `disk` does not"
            ) from error
        communicator = trainer_init(rendezvous.for_server(0))
        return lambda tensor: communicator.broadcast(tensor, src=0)

    async def join_group(self, server: Server, rendezvous: Rendezvous, rank_offset: int) -> None:
        body = {"init_info": rendezvous.for_server(rank_offset)}
        await server.ask("/init_weight_transfer_engine", body, retry=False)

    async def begin_update(self, server: Server) -> None:
        await server.ask("/start_weight_update", {}, retry=False)

    async def receive(self, server: Server, rendezvous: Rendezvous, bucket: Bucket) -> None:
        await server.ask(
            "/update_weights", {"update_info": _listing(bucket, "dtype_names")}, retry=False
        )

    async def end_update(self, server: Server) -> None:
        await server.ask("/finish_weight_update", {}, retry=False)
        await self._reset_cache(server)

    async def _reset_cache(self, server: Server) -> None:
        def read(reply: Any) -> None:
            if not reply["success"]:
                raise TryAgain("requests are still running, so the old weights' cache remains")

        await server.ask("/reset_prefix_cache", {}, read)


class Sglang:
    """It flushes its prefix cache by itself after each update."""

    untempered_remedy = "start SGLang without SGLANG_RETURN_ORIGINAL_LOGPROB"

    async def context_length(self, server: Server) -> int | None:
        return await server.ask("/server_info", read=lambda reply: reply["context_length"])

    async def complete(
        self, server: Server, ids: list[int], sampling: Sampling, seed: int
    ) -> Completion:
        def read(reply: Any) -> Completion:
            ending, rows = (
                reply["meta_info"]["finish_reason"],
                reply["meta_info"].get("output_token_logprobs"),
            )
            if ending["type"] not in ("stop", "length"):
                raise TryAgain(
                    f"the request ended with `{ending['type']}`: {ending.get('message')}"
                )
            return _completion([row[1] for row in rows], [row[0] for row in rows])

        settings = _plain(sampling) | {
            "max_new_tokens": sampling.max_new_tokens,
            "sampling_seed": seed,
        }
        body = {"input_ids": ids, "sampling_params": settings, "return_logprob": True}
        return await server.ask("/generate", body, read)

    async def load_from_disk(self, server: Server, folder: str) -> None:
        await server.ask("/update_weights_from_disk", {"model_path": folder})

    async def workers(self, server: Server) -> int:
        info = await server.ask("/server_info")
        # A worker takes its rank in the group from its tensor-parallel rank alone.
        if info["pp_size"] > 1 or (info["dp_size"] > 1 and not info.get("enable_dp_attention")):
            raise UserError(
                f"{server.url} has pipeline or data parallelism: use server.weight_sync: disk"
            )
        return info["tp_size"]

    def open_group(self, rendezvous: Rendezvous) -> Broadcast:
        """A second world, with the keys that SGLang's workers look for. torch has no public way."""
        name: Any = rendezvous.name
        size, timeout = rendezvous.world_size, timedelta(seconds=rendezvous.timeout)
        store = dist.TCPStore(
            rendezvous.master_address, rendezvous.master_port, size, True, timeout
        )
        group: Any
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
        return lambda tensor: dist.broadcast(tensor, 0, group)

    async def join_group(self, server: Server, rendezvous: Rendezvous, rank_offset: int) -> None:
        with contextlib.suppress(Refused):  # a run that was killed may have left an update open
            await self.end_update(server)
        body = rendezvous.for_server(rank_offset) | {
            "group_name": rendezvous.name,
            "backend": _backend(),
        }
        await server.ask("/init_weights_update_group", body, retry=False)

    async def begin_update(self, server: Server) -> None:
        await server.ask("/begin_weight_update", {}, retry=False)

    async def receive(self, server: Server, rendezvous: Rendezvous, bucket: Bucket) -> None:
        body = _listing(bucket, "dtypes") | {"group_name": rendezvous.name}
        await server.ask("/update_weights_from_distributed", body, retry=False)

    async def end_update(self, server: Server) -> None:
        await server.ask("/end_weight_update", {}, retry=False)


DIALECTS: dict[str, Dialect] = {"vllm": Vllm(), "sglang": Sglang()}


def _plain(sampling: Sampling) -> dict[str, Any]:
    """Everything is spelt out, since a server takes its defaults from the model's own files."""
    neutral = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
    penalties = {"presence_penalty": 0.0, "frequency_penalty": 0.0}
    return (
        neutral
        | penalties
        | {"temperature": sampling.temperature, "stop_token_ids": list(sampling.stop_ids)}
    )


def _completion(ids: list[int], logprobs: list[float | None]) -> Completion:
    if not ids or len(ids) != len(logprobs):
        raise TryAgain(f"the reply has {len(ids)} tokens and {len(logprobs)} logprobs")
    return Completion(ids, [math.nan if each is None else each for each in logprobs])


def _listing(bucket: Bucket, dtype_field: str) -> dict[str, Any]:
    return {
        "names": [name for name, _ in bucket],
        dtype_field: [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
        "shapes": [list(tensor.shape) for _, tensor in bucket],
    }


def _backend() -> str:
    return "nccl" if torch.cuda.is_available() else "gloo"
