"""What the stand-in servers do at each route, and the faults that they can play."""

import base64
import io
import os
import threading
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed import distributed_c10d

from megatron_rl.checkpoint.peft import read_adapter
from megatron_rl.inference.embedded.decoder import Decoder
from megatron_rl.inference.engine import Request
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora import merged

# What a model's generation config may set, and a real server then applies unless told otherwise.
MODEL_DEFAULTS = {"top_p": 0.95, "top_k": 20, "repetition_penalty": 1.05}
# The servers' own limit on a sample, which is below a tiny model's.
LONGEST = 256


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


class Model:
    """Samples a token at a time, so that a pause can come between any two."""

    def __init__(self, folder):
        self.folder, self.architecture = folder, Architecture.read(folder)
        self.decoder = Decoder(self.architecture, torch.float32, torch.device("cpu"), 1e8)
        self.load(folder)

    def load(self, folder):
        files = list(Path(folder).glob("*.safetensors"))
        if not files:
            raise Refusal(400, f"Cannot find any model weights with `{folder}`")
        for file in files:
            self.take(load_file(file).items())

    def load_adapter(self, folder):
        adapter, model = read_adapter(folder, self.architecture), self.architecture
        base = load_file(self.folder / "model.safetensors").items()
        self.take(merged(base, adapter.lora.table(model), adapter.factors(model)))

    def take(self, weights):
        try:
            self.decoder.load(weights)
        except (KeyError, RuntimeError) as error:
            raise Refusal(400, f"Failed to load weights: {error}") from error

    def check(self, ids, limit, settings):
        if not ids or not all(
            type(id_) is int and 0 <= id_ < self.architecture.vocab for id_ in ids
        ):
            raise Refusal(400, "the prompt is empty or out of vocabulary")
        if len(ids) + limit > LONGEST:
            raise Refusal(400, "the request exceeds the model's maximum context length")
        given = MODEL_DEFAULTS | settings
        assert given["top_p"] == given["repetition_penalty"] == 1
        assert given["top_k"] in (-1, 0) or (given["top_k"], limit) == (1, 1)  # a sign of life

    def next_token(self, ids, temperature, seed, untempered):
        request = Request(np.array(ids), 1, temperature, (), seed * LONGEST + len(ids))
        logits = []
        with self.decoder.model.lm_head.register_forward_hook(lambda *io: logits.append(io[2])):
            ((_, completion),) = self.decoder.advance([(0, request)])
        (token,), (logprob,) = completion.ids, completion.logprobs
        return token, logits[0].flatten().log_softmax(0)[token].item() if untempered else logprob

    def routes_as_npy(self, ids):
        """As vLLM sends them, which it cannot on a CPU."""
        request = Request(np.array(ids[:-1]), 1, 0.0, (), 0, routes=self.architecture.route_shape)
        ((_, completion),) = self.decoder.advance([(0, request)])
        np.save(file := io.BytesIO(), completion.routed_experts)
        return base64.b64encode(file.getvalue()).decode()


class Routes:
    """A method serves the route of its name."""

    def __init__(self, model, faults, keys):
        self.model, self.faults, self.keys, self.lock = model, faults, keys, threading.Lock()
        self.version, self.adapters = "default", []
        self.requests, self.running, self.most_running, self.prompts = 0, 0, 0, []
        self.group, self.updating, self.paused, self.asleep = None, False, False, False
        self.turn = threading.Condition()

    def health(self):
        return {}

    def plant(self, **faults):
        self.faults.update(faults)
        return {}

    def statistics(self):
        return {"most_running": self.most_running, "prompts": self.prompts}

    def require(self, variable, authorization):
        if (key := self.keys.get(variable)) and authorization != f"Bearer {key}":
            raise Refusal(401, "Unauthorized")

    def set_paused(self, paused):
        with self.turn:
            self.paused = paused
            self.model.decoder.clear()
            self.turn.notify_all()
        return {}

    def set_asleep(self, asleep):
        """A real server's weights are then garbage."""
        if self.faults.get("exit_at_sleep") and self.requests > 4:
            os._exit(1)
        self.asleep = asleep
        print("sleep" if asleep else "wake", flush=True)
        for parameter in self.model.decoder.model.parameters() if asleep else ():
            parameter.data.zero_()
        return {}

    def take_weights(self):
        assert self.paused, "the weights changed under running requests and their cache"
        assert not self.asleep, "weights came to a server that sleeps"
        if self.faults.get("exit_in_update"):
            os._exit(1)

    def sample(self, ids, limit, settings, seed):
        """The ids, their logprobs, why they ended, and the weights that sampled each."""
        with self.lock:
            self.requests += 1
            number, self.running = self.requests, self.running + 1
            self.most_running = max(self.most_running, self.running)
            self.prompts.append(ids)
        try:
            if number > self.faults.get("exit_after", number):
                os._exit(1)
            if number > self.faults.get("silent_after", number):
                time.sleep(600)
            time.sleep(self.faults.get("delay", 0))
            if number == self.faults.get("error_at"):
                raise Refusal(500, "EngineCore encountered an issue")
            if number == self.faults.get("abort_at"):
                return [7], [-1.0], "abort", []
            self.model.check(ids, limit, settings)
            new, logprobs, spans = [], [], []
            while len(new) < limit:
                time.sleep(self.faults.get("token_delay", 0))
                with self.turn:
                    self.turn.wait_for(lambda: not self.paused)
                    assert not self.updating, "sampled from half-updated weights"
                    assert not self.asleep, "sampled while asleep"
                    token, logprob = self.model.next_token(
                        ids + new, settings["temperature"], seed, self.faults.get("untempered")
                    )
                    spans.append({"version": self.version, "start": len(new), "end": len(new) + 1})
                new.append(token)
                logprobs.append(logprob)
                if token in settings["stop_token_ids"]:
                    return new, logprobs, "stop", spans
            return new, logprobs, "length", spans
        finally:
            with self.lock:
                self.running -= 1

    def receive(self, names, dtypes, shapes, broadcast):
        if not self.updating or self.faults.get("refuse_weights"):
            raise Refusal(400, "weights must come between the start and the end of an update")
        self.take_weights()
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
            try:
                broadcast(tensor := torch.empty(shape, dtype=getattr(torch, dtype)))
            except RuntimeError as error:
                raise Refusal(400, f"Failed to receive weights: {error}") from error
            self.model.take([(name, tensor)])


class Vllm(Routes):
    DEV_ROUTES = ("collective_rpc", "pause", "resume", "get_world_size")

    def authorise(self, route, authorization):
        if route.startswith("v1_"):
            self.require("VLLM_API_KEY", authorization)

    def v1_models(self):
        return {
            "object": "list",
            "data": [{"id": "model", "max_model_len": LONGEST}],
        }

    def v1_completions(
        self, prompt, max_tokens=16, logprobs=None, return_token_ids=None, seed=None, **settings
    ):
        ids, values, reason, spans = self.sample(prompt, max_tokens, settings, seed)
        choice = {
            "text": "",
            "finish_reason": reason,
            "token_ids": ids if return_token_ids else None,
            "weight_versions": spans if settings.get("return_weight_versions") else None,
        }
        if self.model.architecture.experts:
            with self.turn:
                choice["routed_experts"] = self.model.routes_as_npy(prompt + ids)
        return {
            "choices": [
                choice | {"logprobs": None if logprobs is None else {"token_logprobs": values}}
            ]
        }

    def weight_info(self):
        return {"weight_version": self.version}

    def update_weight_version(self, new_version):
        self.version = new_version
        return {"success": True, "new_version": new_version}

    def collective_rpc(self, method, kwargs=None):
        if method == "has_incomplete_weight_update":
            return {"results": [str(self.updating)]}
        if method != "reload_weights":
            raise Refusal(500, f"Method {method!r} is not implemented")
        self.take_weights()
        self.model.load(kwargs["weights_path"])
        return {"results": [None]}

    def pause(self, mode="abort", clear_cache="true"):
        assert (mode, clear_cache) == ("keep", "true")
        return self.set_paused(True)

    def resume(self):
        return self.set_paused(False)

    def sleep(self, level="1"):
        return self.set_asleep(True)

    def wake_up(self):
        self.set_asleep(False)
        return self.set_paused(False)

    def get_world_size(self):
        return {"world_size": 1}

    def init_weight_transfer_engine(self, init_info):
        self.group = GlooCommunicator(init_info, init_info["rank_offset"])
        return {"message": "Weight transfer initialized"}

    def start_weight_update(self):
        if self.updating or self.group is None:
            raise Refusal(500, "a weight update is already active, or transfer is not initialized")
        self.updating = True
        return {"message": "Weight update started"}

    def update_weights(self, update_info):
        listing = (update_info[name] for name in ("names", "dtype_names", "shapes"))
        self.receive(*listing, lambda tensor: self.group.broadcast(tensor, src=0))
        return {"message": "Weights updated"}

    def finish_weight_update(self, weight_version=None):
        if not self.updating:
            raise Refusal(500, "finish_weight_update called without a matching start")
        self.version = weight_version or self.version
        self.updating = False
        return {"message": "Weight update finished"}


class GlooCommunicator:
    """In the place of vLLM's NCCL wrapper, on both sides."""

    def __init__(self, info, rank=0):
        size = info["world_size"]
        store = dist.TCPStore(
            info["master_address"], info["master_port"], size, rank == 0, timedelta(seconds=60)
        )
        self.group = dist.ProcessGroupGloo(store, rank, size)

    def broadcast(self, tensor, src):
        self.group.broadcast(tensor, src).wait()

    def destroy(self):
        self.group = None


class Sglang(Routes):
    def authorise(self, route, authorization):
        if route in ("generate", "server_info", "model_info"):
            self.require("SGLANG_API_KEY", authorization)
        elif any(word in route for word in ("weight", "generation", "memory", "lora")):
            if "SGLANG_ADMIN_API_KEY" not in self.keys:
                raise Refusal(403, "this server was started without an admin API key")
            self.require("SGLANG_ADMIN_API_KEY", authorization)

    def model_info(self):
        return {"weight_version": self.version, "model_path": str(self.model.folder)}

    def server_info(self):
        return {
            "context_length": None,
            "max_req_len": LONGEST,
            "max_req_input_len": LONGEST - 6,
            "max_total_num_tokens": LONGEST,
            "page_size": 1,
            "tp_size": 1,
            "pp_size": 1,
            "dp_size": 1,
            "version": "1.0.1",
            "enable_lora": True,
            "lora_target_modules": ["all"],
            "max_lora_rank": 16,
        }

    def generate(self, input_ids, sampling_params, return_logprob=False, lora_path=None):
        if self.faults.pop("restart", False):
            self.version, self.adapters = "default", []
        if lora_path and lora_path not in self.adapters:
            raise Refusal(400, f"Got LoRA adapter that has never been loaded: {lora_path}")
        known = {
            "max_new_tokens",
            "stop_token_ids",
            "temperature",
            "top_p",
            "top_k",
            "min_p",
            "sampling_seed",
        }
        if unknown := {name for name in sampling_params if not name.endswith("_penalty")} - known:
            raise Refusal(400, f"unknown sampling parameters {unknown}")
        if sampling_params.get("top_k") == 0:
            raise Refusal(400, "top_k must be -1 (disable) or at least 1")
        limit, seed = sampling_params.get("max_new_tokens", 128), sampling_params["sampling_seed"]
        if len(input_ids) > LONGEST - 6 or len(input_ids) + limit > LONGEST:
            raise Refusal(400, "the input is too long")
        limit = min(limit, LONGEST - 2 - len(input_ids))  # what its cache has room for
        ids, values, reason, spans = self.sample(input_ids, limit, sampling_params, seed)
        details = {"finish_reason": {"type": reason}, "weight_versions": spans}
        rows = {
            "output_token_logprobs": [
                [value, id_, None] for value, id_ in zip(values, ids, strict=True)
            ]
        }
        return {
            "text": "",
            "output_ids": ids,
            "meta_info": details | (rows if return_logprob else {}),
        }

    def update_weight_version(self, new_version, abort_all_requests=True):
        assert not abort_all_requests
        self.version = new_version
        return {"success": True}

    def load_lora_adapter(self, lora_name, lora_path):
        """Only the newest is in effect, so a run may have no staleness."""
        assert lora_name not in self.adapters
        assert len(self.adapters) < 2, "old adapters pile up"
        self.model.load_adapter(Path(lora_path))
        self.adapters.append(lora_name)
        return {"success": True}

    def unload_lora_adapter(self, lora_name):
        if lora_name not in self.adapters:
            raise Refusal(400, f"{lora_name} does not exist")
        self.adapters.remove(lora_name)
        return {"success": True}

    def pause_generation(self, mode="abort"):
        assert mode == "retract"
        return self.set_paused(True)

    def continue_generation(self):
        return self.set_paused(False)

    def release_memory_occupation(self):
        return self.set_asleep(True)

    def resume_memory_occupation(self):
        return self.set_asleep(False)

    def update_weights_from_disk(self, model_path, weight_version=None):
        self.take_weights()
        self.model.load(model_path)
        self.version = weight_version or self.version
        return {"success": True, "message": "Succeeded to update model weights."}

    def init_weights_update_group(
        self, master_address, master_port, rank_offset, world_size, group_name, backend="nccl"
    ):
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        store, *_ = next(
            dist.rendezvous(f"tcp://{master_address}:{master_port}", rank_offset, world_size)
        )
        group, _ = distributed_c10d._new_process_group_helper(
            world_size,
            rank_offset,
            [],
            dist.Backend(backend),
            dist.PrefixStore(group_name, store),
            group_name=group_name,
            timeout=timedelta(seconds=60),
        )
        distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(world_size)}
        self.group = {group_name: group}
        return {"success": True, "message": "Succeeded to initialize custom process group."}

    def begin_weight_update(self):
        if self.updating:
            raise Refusal(400, "a weight-update session is already open")
        self.updating = True
        return {"success": True, "message": "Success"}

    def update_weights_from_distributed(
        self, names, dtypes, shapes, group_name, weight_version=None
    ):
        self.receive(
            names, dtypes, shapes, lambda tensor: dist.broadcast(tensor, 0, self.group[group_name])
        )
        self.version = weight_version or self.version
        return {"success": True, "message": "Success"}

    def end_weight_update(self):
        if not self.updating:
            raise Refusal(400, "no weight-update session is open")
        self.updating = False
        return {"success": True, "message": "Success"}
