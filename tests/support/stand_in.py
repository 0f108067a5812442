"""A local server with the routes of vLLM 0.35.0 or SGLang 1.0.1, and a real model behind them.

It is for playing faults, and `tests/servers` holds it to the same tests as the real ones.
Run as `python -m tests.support.stand_in KIND MODEL --port PORT`, or use `serving`.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import queue
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed import distributed_c10d

from megatron_rl.inference.embedded.engine import EmbeddedEngine
from megatron_rl.inference.engine import Request, Sampling
from megatron_rl.model.architecture import Architecture
from megatron_rl.parallel.cpu_tuning import tuned_for_cpu
from tests.support.commands import wait_until
from tests.support.ranks import free_port

# What a model's generation config may set, and a real server then applies unless told otherwise.
MODEL_DEFAULTS = {"top_p": 0.95, "top_k": 20, "repetition_penalty": 1.05}
KEYS = {
    "VLLM_API_KEY": "plain-secret-of-vllm",
    "SGLANG_API_KEY": "plain-secret-of-sglang",
    "SGLANG_ADMIN_API_KEY": "admin-secret-of-sglang",
}
# The servers' own limit on a sample, which is below a tiny model's.
LONGEST = 256


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


class Model:
    """Batches the requests that arrive together, as the real servers do."""

    def __init__(self, folder):
        self.architecture = Architecture.read(folder)
        self.engine = EmbeddedEngine(self.architecture, torch.float32, torch.device("cpu"))
        self.load(folder)
        self.waiting, self.lock = queue.Queue(), threading.Lock()
        threading.Thread(target=self.decode_for_ever, daemon=True).start()

    def load(self, folder):
        files = list(Path(folder).glob("*.safetensors"))
        if not files:
            raise Refusal(400, f"Cannot find any model weights with `{folder}`")
        for file in files:
            self.take(load_file(file).items())

    def take(self, weights):
        try:
            self.engine.receive_weights(iter(weights))
        except (KeyError, RuntimeError) as error:
            raise Refusal(400, f"Failed to load weights: {error}") from error

    def complete(self, ids, limit, settings, seed):
        if not ids or not all(
            type(id_) is int and 0 <= id_ < self.architecture.vocab for id_ in ids
        ):
            raise Refusal(400, "the prompt is empty or out of vocabulary")
        if len(ids) + limit > LONGEST:
            raise Refusal(400, "the request exceeds the model's maximum context length")
        given = MODEL_DEFAULTS | settings
        assert given["top_p"] == given["repetition_penalty"] == 1
        assert given["top_k"] in (-1, 0)
        sampling = Sampling(limit, settings["temperature"], tuple(settings["stop_token_ids"]), 0)
        self.waiting.put((sampling, seed, Request(np.array(ids), 0), future := Future()))
        completion = future.result()
        return completion, "stop" if completion.ids[-1] in sampling.stop_ids else "length"

    def untempered(self, ids, completion):
        with self.lock, torch.no_grad():
            logits = self.engine._model(torch.tensor([ids + completion.ids])).logits[
                0, len(ids) - 1 : -1
            ]
        return logits.log_softmax(dim=1)[range(len(logits)), completion.ids].tolist()

    def decode_for_ever(self):
        while True:
            batch = [self.waiting.get()]
            with contextlib.suppress(queue.Empty):
                while True:
                    batch.append(self.waiting.get(timeout=0.05))
            for sampling in {each[0] for each in batch}:
                _, seeds, requests, futures = zip(
                    *sorted((e for e in batch if e[0] == sampling), key=lambda e: e[1]), strict=True
                )
                assert len(set(seeds)) == len(seeds), "equal seeds would give equal responses"
                with self.lock:
                    completions = self.engine.generate(requests, replace(sampling, seed=seeds[0]))
                for future, completion in zip(futures, completions, strict=True):
                    future.set_result(completion)


class Routes:
    """A method serves the route of its name."""

    def __init__(self, model, faults, keys):
        self.model, self.faults, self.keys, self.lock = model, faults, keys, threading.Lock()
        self.version = "default"
        self.requests, self.running, self.most_running, self.prompts = 0, 0, 0, []
        self.group, self.updating, self.stale_cache = None, False, False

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

    def spans(self, ids):
        return [{"version": self.version, "start": 0, "end": len(ids)}]

    def sample(self, ids, limit, settings, seed):
        """The ids, their logprobs and why they ended."""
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
                return [7], [-1.0], "abort"
            assert not self.updating, "sampled from half-updated weights"
            assert not self.stale_cache, "sampled from the old weights' cache"
            completion, reason = self.model.complete(ids, limit, settings, seed)
            untempered = self.faults.get("untempered")
            return (
                completion.ids,
                self.model.untempered(ids, completion) if untempered else completion.logprobs,
                reason,
            )
        finally:
            with self.lock:
                self.running -= 1

    def receive(self, names, dtypes, shapes, broadcast):
        if not self.updating or self.faults.get("refuse_weights"):
            raise Refusal(400, "weights must come between the start and the end of an update")
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
            try:
                broadcast(tensor := torch.empty(shape, dtype=getattr(torch, dtype)))
            except RuntimeError as error:
                raise Refusal(400, f"Failed to receive weights: {error}") from error
            self.model.take([(name, tensor)])


class Vllm(Routes):
    DEV_ROUTES = ("collective_rpc", "reset_prefix_cache", "get_world_size")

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
        ids, values, reason = self.sample(prompt, max_tokens, settings, seed)
        choice = {
            "text": "",
            "finish_reason": reason,
            "token_ids": ids if return_token_ids else None,
            "weight_versions": self.spans(ids) if settings.get("return_weight_versions") else None,
        }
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
        self.model.load(kwargs["weights_path"])
        self.stale_cache = True
        return {"results": [None]}

    def reset_prefix_cache(self):
        self.stale_cache = self.stale_cache and self.running > 0
        return {"success": not self.running}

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
        self.updating, self.stale_cache = False, True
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


class Sglang(Routes):
    def authorise(self, route, authorization):
        if route in ("generate", "server_info", "model_info"):
            self.require("SGLANG_API_KEY", authorization)
        elif "weight" in route:
            if "SGLANG_ADMIN_API_KEY" not in self.keys:
                raise Refusal(403, "this server was started without an admin API key")
            self.require("SGLANG_ADMIN_API_KEY", authorization)

    def model_info(self):
        return {"weight_version": self.version}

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
        }

    def generate(self, input_ids, sampling_params, return_logprob=False):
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
        ids, values, reason = self.sample(input_ids, limit, sampling_params, seed)
        details = {"finish_reason": {"type": reason}, "weight_versions": self.spans(ids)}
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

    def update_weights_from_disk(self, model_path, weight_version=None):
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


def serve(kind, folder, port, faults, keys):
    routes = {"vllm": Vllm, "sglang": Sglang}[kind](Model(Path(folder)), faults, keys)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            name, status = self.path.strip("/").replace("/", "_"), 200
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            try:
                if not hasattr(routes, name) or (
                    faults.get("no_dev_mode") and name in Vllm.DEV_ROUTES
                ):
                    raise Refusal(404, "Not Found")
                routes.authorise(name, self.headers["Authorization"])
                if self.command == "GET" and name.startswith("update_"):
                    raise Refusal(405, "Method Not Allowed")
                if faults.get("quotes_headers"):
                    raise Refusal(502, f"Bad Gateway, for a request with {self.headers}")
                reply = getattr(routes, name)(**body)
            except Refusal as refusal:
                status, reply = refusal.status, {"error": {"message": refusal.message}}
            except (TypeError, KeyError, AssertionError) as error:
                status, reply = 400, {"error": {"message": repr(error)}}
            with contextlib.suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 512
    with tuned_for_cpu():
        ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


@contextlib.contextmanager
def serving(kind, folder, port=None, keys=None, **faults):
    """Gives the server's URL."""
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    process = multiprocessing.get_context("forkserver").Process(
        target=serve, args=(kind, folder, port, faults, keys or {})
    )

    def is_up():
        assert process.is_alive()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).status_code

    process.start()
    try:
        wait_until(is_up)
        yield url
    finally:
        process.kill()
        process.join()


def plant(url, **faults):
    httpx.post(f"{url}/plant", json=faults, trust_env=False).raise_for_status()


def statistics(url):
    return httpx.get(f"{url}/statistics", trust_env=False).json()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kind")
    parser.add_argument("model")
    parser.add_argument("--port", type=int)
    parser.add_argument("--api-key")
    options, _ = parser.parse_known_args()
    # As with the real ones, only SGLang's plain key cannot come from the environment.
    given = {name: os.environ.get(name) for name in KEYS} | {"SGLANG_API_KEY": options.api_key}
    serve(options.kind, options.model, options.port, {}, {n: k for n, k in given.items() if k})
