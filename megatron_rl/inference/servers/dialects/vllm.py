"""vLLM's routes, fields and errors, as of 0.35.0."""

import base64
import contextlib
import io
from operator import itemgetter
from typing import Any

import numpy as np

from megatron_rl.inference.engine import Request
from megatron_rl.inference.servers import nccl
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
from megatron_rl.inference.servers.http import Refused, Server, ServerError, TryAgain
from megatron_rl.inference.servers.keys import Key
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.runtime.errors import UserError


class Vllm:
    """The `Dialect` of `vllm serve`, whose routes for weights exist only in its dev mode."""

    untempered_remedy = "start vLLM with --logprobs-mode processed_logprobs"
    nccl_remedy = (
        "The trainer and the servers must use the same version of NCCL: set "
        f"{nccl.LIBRARY_VARIABLE} in the trainer to the servers' {nccl.DEFAULT_LIBRARY}"
    )
    # vLLM has one key. We send it on every route, since `vllm_middleware` asks for it there.
    KEY = Key("VLLM_API_KEY", "--api-key")
    keys: tuple[Key, ...] = (KEY,)
    MASK_FLAG = "--return-sampling-mask"
    # vLLM's stand-in for minus infinity.
    LOWEST_LOGPROB = -9999.0
    ADAPTER, ADAPTER_RANKS = "megatron-rl-adapter", (8, 16, 32, 64, 128, 256, 320, 512)
    ADAPTER_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"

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

    async def complete(
        self, server: Server, request: Request, adapter: str | None = None
    ) -> Sampled:
        def read(reply: Any) -> Sampled:
            choice = reply["choices"][0]
            if choice["finish_reason"] not in ("stop", "length"):
                raise TryAgain(f"the request ended with `{choice['finish_reason']}`")
            sets = routes = None
            if request.wants_mask:
                sets = needed(choice, "sampling_mask", server, MASKS, self.MASK_FLAG)
                logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
            else:
                logprobs = choice["logprobs"]["token_logprobs"]
            if request.routes:
                encoded = needed(choice, "routed_experts", server, ROUTES, ROUTES_FLAG)
                routes = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
            known = [None if each == self.LOWEST_LOGPROB else each for each in logprobs]
            return sampled_from(request, choice["token_ids"], known, sets, routes, choice)

        settings = sampling_settings(request) | {
            "max_tokens": request.max_new_tokens,
            "seed": request.seed,
        }
        if request.temperature == 0 and (request.top_p < 1 or request.top_k):
            settings |= {"temperature": 1.0, "top_k": 1}  # a server that reports masks refuses 0
        ids, settings["logprobs"] = request.ids.tolist(), 0
        model = {"model": adapter} if adapter else {}
        if request.wants_mask:  # which only this route reports
            body = {"token_ids": ids, "sampling_params": settings} | model
            return await server.ask(self.KEY, "/inference/v1/generate", body, read)
        wanted = {"return_token_ids": True, "return_weight_versions": True}
        return await server.ask(
            self.KEY, "/v1/completions", settings | wanted | model | {"prompt": ids}, read
        )

    async def label(self, server: Server) -> str:
        return await server.ask(self.KEY, "/weight_info", read=itemgetter("weight_version"))

    async def pause(self, server: Server) -> None:
        await server.ask(self.KEY, "/pause?mode=keep&clear_cache=true", {})

    async def resume(self, server: Server) -> None:
        await server.ask(self.KEY, "/resume", {})

    async def sleep(self, server: Server, keeps_weights: bool) -> None:
        await server.ask(self.KEY, f"/sleep?level={1 if keeps_weights else 2}", {})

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

    def adapter_options(self, lora: Lora, sleeps: bool = False) -> list[list[str]] | None:
        rank = next((each for each in self.ADAPTER_RANKS if each >= lora.peft_config["r"]), None)
        return [["--enable-lora"], [f"--max-lora-rank={rank}"]] if rank else None

    async def model_path(self, server: Server) -> str:
        return await server.ask(self.KEY, "/v1/models", read=lambda reply: reply["data"][0]["root"])

    async def takes_adapter(self, server: Server, lora: Lora) -> bool:
        info = await server.ask(self.KEY, "/server_info?config_format=json")
        settings = info["vllm_config"]["lora_config"]
        if not (settings and info["vllm_env"].get(self.ADAPTER_VARIABLE)):
            return False
        return (
            not settings.get("target_modules")
            and settings["max_lora_rank"] >= lora.peft_config["r"]
        )

    async def load_adapter(self, server: Server, folder: str, label: str) -> str:
        """In place, so running requests go on with it, as they do with whole weights."""
        await self.pause(server)
        await server.ask(self.KEY, "/update_weight_version", {"new_version": label})
        body = {"lora_name": self.ADAPTER, "lora_path": folder, "load_inplace": True}
        await server.ask(self.KEY, "/v1/load_lora_adapter", body)
        return self.ADAPTER

    async def unload_adapter(self, server: Server, name: str) -> None:
        await server.ask(self.KEY, "/v1/unload_lora_adapter", {"lora_name": name})

    async def workers(self, server: Server) -> int:
        return await server.ask(self.KEY, "/get_world_size", read=itemgetter("world_size"))

    def open_group(self, rendezvous: Rendezvous) -> PendingGroup:
        try:
            sender = nccl.Sender(rendezvous.nccl_library)
        except RuntimeError as error:
            raise ServerError(f"the broadcast to the servers cannot start: {error}") from error

        def connect() -> WeightGroup:
            sender.connect(rendezvous.world_size)
            return WeightGroup(sender.broadcast, sender.close)

        invitation = {
            "nccl_unique_id_b64": base64.b64encode(sender.unique_id).decode(),
            "world_size": rendezvous.world_size,
        }
        return PendingGroup(invitation, connect)

    async def join_group(
        self, server: Server, invitation: dict[str, Any], rank_offset: int
    ) -> None:
        body = {"init_info": invitation | {"rank_offset": rank_offset}}
        await server.ask(self.KEY, "/init_weight_transfer_engine", body)

    async def begin_update(self, server: Server) -> None:
        await server.ask(self.KEY, "/start_weight_update", {})

    async def receive(
        self, server: Server, rendezvous: Rendezvous, bucket: list[Listed], label: str
    ) -> None:
        body = {"update_info": listing(bucket, "dtype_names")}
        await server.ask(self.KEY, "/update_weights", body)

    async def end_update(self, server: Server, label: str) -> None:
        await server.ask(self.KEY, "/finish_weight_update", {"weight_version": label})
