"""SGLang's routes, fields and errors, as of 1.0.1."""

import base64
import contextlib
import functools
import uuid
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from http import HTTPStatus
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.inference.engine import Request
from megatron_rl.inference.servers.dialects.common import (
    MASKS,
    ROUTES,
    ROUTES_FLAG,
    Listed,
    PendingGroup,
    Rendezvous,
    Sampled,
    WeightGroup,
    listing,
    needed,
    sampled_from,
    sampling_settings,
)
from megatron_rl.inference.servers.http import Refused, Server, TryAgain
from megatron_rl.inference.servers.keys import Key
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.runtime.errors import UserError

CUMEM_VARIABLE = "NCCL_CUMEM_ENABLE"


class Sglang:
    """It flushes its prefix cache by itself after each update."""

    untempered_remedy = "start SGLang without SGLANG_RETURN_ORIGINAL_LOGPROB"
    nccl_remedy = (
        "The trainer and the servers must use the same version of NCCL and the same value of "
        f"{CUMEM_VARIABLE}, which SGLang takes to be 0 unless it is set"
    )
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

    async def complete(
        self, server: Server, request: Request, adapter: str | None = None
    ) -> Sampled:
        """SGLang also stops at the EOS of config.json, even a stale one. It is asked to go on."""
        parts, ids, rest = list[Sampled](), list[int](), request
        while True:
            part, ended_on = await self._complete(server, rest, adapter)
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

    async def _complete(
        self, server: Server, request: Request, adapter: str | None
    ) -> tuple[Sampled, Any]:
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
                sets = needed(details, "output_token_sampling_mask", server, MASKS, remedy)
                logprobs = details["output_token_sampling_logprobs"]
            if request.routes:
                encoded = needed(details, "routed_experts", server, ROUTES, ROUTES_FLAG)
                routes = np.frombuffer(base64.b64decode(encoded), np.int32)
            return sampled_from(request, ids, logprobs, sets, routes, details), ending.get(
                "matched"
            )

        settings = sampling_settings(request) | {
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
        body |= {"lora_path": adapter} if adapter else {}
        return await server.ask(self.KEY, "/generate", body, read)

    async def label(self, server: Server) -> str:
        return await server.ask(self.KEY, "/model_info", read=itemgetter("weight_version"))

    async def pause(self, server: Server) -> None:
        await server.ask(self.ADMIN_KEY, "/pause_generation", {"mode": "retract"})

    async def resume(self, server: Server) -> None:
        await server.ask(self.ADMIN_KEY, "/continue_generation", {})

    async def sleep(self, server: Server, keeps_weights: bool) -> None:
        """Whether the server keeps its weights was settled by `adapter_options`."""
        # SGLang releases nothing while a request runs, even one whose client has given up on it.
        await self.pause(server)
        await server.ask(self.ADMIN_KEY, "/release_memory_occupation", {})

    async def wake(self, server: Server) -> None:
        await server.ask(self.ADMIN_KEY, "/resume_memory_occupation", {})

    async def close_abandoned_update(self, server: Server) -> None:
        with contextlib.suppress(Refused):  # none is open
            await server.ask(self.ADMIN_KEY, "/end_weight_update", {})

    async def load_from_disk(self, server: Server, folder: str, label: str) -> None:
        body = {"model_path": folder, "weight_version": label}
        await server.ask(self.ADMIN_KEY, "/update_weights_from_disk", body)

    def adapter_options(self, lora: Lora, sleeps: bool = False) -> list[list[str]] | None:
        # It joins the adapters of the matrices that it fuses, and drops one that has no partner.
        # It has other names for DeltaNet's.
        partners = {"q": "v", "k": "q", "v": "q", "gate": "up", "up": "gate"}
        for module in lora.modules:
            owner, _, end = module.removesuffix("_proj").rpartition(".")
            partner = f"{owner}.{partners.get(end, end)}_proj"
            if partner not in lora.modules or owner.endswith("linear_attn"):
                return None
        rank, ends = lora.peft_config["r"], lora.peft_config["target_modules"]
        options = [["--enable-lora"], [f"--max-lora-rank={rank}"], ["--lora-target-modules", *ends]]
        return options + [["--enable-weights-cpu-backup"]] * sleeps

    async def model_path(self, server: Server) -> str:
        return await server.ask(self.KEY, "/model_info", read=itemgetter("model_path"))

    async def takes_adapter(self, server: Server, lora: Lora) -> bool:
        info = await server.ask(self.KEY, "/server_info")
        if not (self.adapter_options(lora) and info.get("enable_lora") and info["dp_size"] == 1):
            return False
        taken = set(info["lora_target_modules"] or ())
        has_all = "all" in taken or taken >= set(lora.peft_config["target_modules"])
        return has_all and (info["max_lora_rank"] or 0) >= lora.peft_config["r"]

    async def load_adapter(self, server: Server, folder: str, label: str) -> str:
        """It cannot replace one, so running requests end with the adapter that they began with."""
        name = f"{label}-{uuid.uuid4().hex[:8]}"
        body = {"new_version": label, "abort_all_requests": False}
        await server.ask(self.ADMIN_KEY, "/update_weight_version", body)
        body = {"lora_name": name, "lora_path": folder}
        await server.ask(self.ADMIN_KEY, "/load_lora_adapter", body)
        return name

    async def unload_adapter(self, server: Server, name: str) -> None:
        with contextlib.suppress(Refused):  # it has restarted since
            await server.ask(self.ADMIN_KEY, "/unload_lora_adapter", {"lora_name": name})

    async def workers(self, server: Server) -> int:
        info = await server.ask(self.KEY, "/server_info")
        # A worker takes its rank in the group from its tensor-parallel rank alone.
        if info["pp_size"] > 1 or info["dp_size"] > 1:
            raise UserError(
                f"{server.url} has pipeline or data parallelism: use server.weight_sync: disk"
            )
        return info["tp_size"]

    def open_group(self, rendezvous: Rendezvous) -> PendingGroup:
        invitation = {
            "master_address": rendezvous.master_address,
            "master_port": rendezvous.master_port,
            "world_size": rendezvous.world_size,
            "group_name": rendezvous.name,
            "backend": "nccl" if torch.cuda.is_available() else "gloo",
        }
        return PendingGroup(invitation, functools.partial(_connect, rendezvous))

    async def join_group(
        self, server: Server, invitation: dict[str, Any], rank_offset: int
    ) -> None:
        body = invitation | {"rank_offset": rank_offset}
        await server.ask(self.ADMIN_KEY, "/init_weights_update_group", body)

    async def begin_update(self, server: Server) -> None:
        await server.ask(self.ADMIN_KEY, "/begin_weight_update", {})

    async def receive(
        self, server: Server, rendezvous: Rendezvous, bucket: list[Listed], label: str
    ) -> None:
        body = listing(bucket, "dtypes") | {"group_name": rendezvous.name, "weight_version": label}
        await server.ask(self.ADMIN_KEY, "/update_weights_from_distributed", body)

    async def end_update(self, server: Server, label: str) -> None:
        await server.ask(self.ADMIN_KEY, "/end_weight_update", {})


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


def _connect(rendezvous: Rendezvous) -> WeightGroup:
    """Create a second world, under the store keys that SGLang's workers look for.

    torch has no public way to create a group with processes of another launch.
    """
    name: Any = rendezvous.name
    size = rendezvous.world_size
    timeout = timedelta(seconds=rendezvous.timeout)
    store = dist.TCPStore(rendezvous.master_address, rendezvous.master_port, size, True, timeout)
    backend = dist.Backend(_trainer_backend())
    group: Any
    with _default_group_unbound():
        group, _ = distributed_c10d._new_process_group_helper(
            size, 0, [], backend, dist.PrefixStore(name, store), name, timeout=timeout
        )
    distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    return WeightGroup(
        lambda tensor: dist.broadcast(tensor, 0, group),
        lambda: dist.destroy_process_group(group),
    )


@contextlib.contextmanager
def _default_group_unbound() -> Iterator[None]:
    """torch splits new groups off a default group that has a device, and servers are not in it."""
    world: Any = dist.group.WORLD
    device, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = device


def _trainer_backend() -> str:
    """Return this torch's name for the backend that SGLang's workers call "nccl".

    From torch 2.15 on, "nccl" means a rewritten backend, which meets its peers under other keys
    of the store. SGLang switches back to the original one, whose lasting name is "nccl-legacy".
    """
    if not torch.cuda.is_available():
        return "gloo"
    return "nccl-legacy" if dist.is_backend_available("nccl-legacy") else "nccl"
