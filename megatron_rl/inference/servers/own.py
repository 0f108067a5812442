"""Servers that a run starts for itself: on loopback, with fresh keys, and ended with the run."""

import contextlib
import importlib.util
import itertools
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from megatron_rl.config import Config
from megatron_rl.inference.servers import vllm_middleware
from megatron_rl.inference.servers.dialects import DIALECTS, ROUTES_FLAG, Sglang, Vllm
from megatron_rl.inference.servers.dialects.sglang import CUMEM_VARIABLE
from megatron_rl.inference.servers.placement import Placement
from megatron_rl.inference.servers.ports import free_ports
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.runtime.errors import RunError, writing

SECONDS_TO_START, SECONDS_TO_END, LOG_LINES = 1800, 10, 30
UNTIED = '{"tie_word_embeddings": false}'
# Ends the server's whole process group when our end of its input closes, even if we are killed.
WITH_WATCHDOG = 'exec 3<&0 </dev/null; (trap "" TERM; read -r _ <&3; kill -KILL 0) & exec "$@" 3<&-'
# A server does not inherit the variables whose names start with these.
TRAINER_VARIABLES = (
    # With torchrun's variables, a server's own ranks would look for the trainer's store.
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_"),
    # SGLang's memory saver refuses to start with expandable segments.
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
    # Megatron wants one connection, which would stop a server's streams from overlapping.
    "CUDA_DEVICE_MAX_CONNECTIONS",
    # A broadcast relies on SGLang's own choice of torch's NCCL backend.
    "TORCH_DIST_USE_NCCL2",
)
# What NCCL takes for NCCL_CUMEM_ENABLE when it is not set: use cuMem where the driver has it.
CUMEM_AUTOMATIC = "-2"


class _Started(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]
    log: Path
    earlier_bytes: int
    """Of the log, from runs before this one."""


class OwnServers(contextlib.ExitStack):
    """Building it starts the servers and waits for them. `close` ends them."""

    def __init__(
        self,
        config: Config,
        model: Path,
        dtype: torch.dtype,
        placement: Placement,
        untie: bool = False,
        lora: Lora | None = None,
    ) -> None:
        """`untie`: the model has an output layer of its own, whatever its config says."""
        super().__init__()
        self._untie, self._lora = untie, lora
        self._config, self._placement = config, placement
        self._model, self._dtype = model.resolve(), str(dtype).removeprefix("torch.")
        self._keys = DIALECTS[config.rollout.source].keys
        self.secrets = {key.variable: secrets.token_hex(32) for key in self._keys}
        self._servers: list[_Started] = []
        with contextlib.ExitStack() as on_failure, tempfile.TemporaryDirectory() as private:
            on_failure.callback(self.close)
            ports = free_ports(2 * len(placement.devices))
            for devices in placement.devices:
                self._start(devices, ports.pop(), ports.pop(), Path(private))
            for server in self._servers:
                self._await(server)
            on_failure.pop_all()
        self.urls = [server.url for server in self._servers]

    def logs(self) -> str:
        """The end of each server's log."""
        return "\n".join(map(self._log_of, self._servers))

    def end(self, url: str) -> None:
        """End one server, with all the processes that it has started."""
        _end(self._servers[self.urls.index(url)].process)

    def nccl_library(self) -> str | None:
        """Return the path of the NCCL library that the servers have loaded, if we can see it."""
        with contextlib.suppress(psutil.Error):
            server = psutil.Process(self._servers[0].process.pid)
            for process in [server, *server.children(recursive=True)]:
                for path in (Path(region.path) for region in process.memory_maps()):
                    if path.name.startswith("libnccl.so") and path.exists():
                        return str(path)
        return None

    def _environment(self, devices: list[int]) -> dict[str, str]:
        variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(TRAINER_VARIABLES)
        }
        variables |= self.secrets
        if self._config.rollout.source == "vllm":
            variables["VLLM_SERVER_DEV_MODE"] = "1"
            folders = [variables.get("PYTHONPATH"), str(vllm_middleware.FOLDER)]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
            if self._lora:
                variables[Vllm.ADAPTER_VARIABLE] = "1"
        elif self._config.server.weight_sync == "collective":
            # Both ends of a broadcast must agree on this, and SGLang sets it to 0 if it is unset.
            variables.setdefault(CUMEM_VARIABLE, CUMEM_AUTOMATIC)
        if torch.cuda.is_available():
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            names = [visible.split(",")[device] if visible else str(device) for device in devices]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(names)
        return variables

    def _start(self, devices: list[int], port: int, ranks_port: int, private: Path) -> None:
        log = self._config.output_dir / "servers" / f"{len(self._servers)}.log"
        with writing(log):
            log.parent.mkdir(parents=True, exist_ok=True)
            output = self.enter_context(log.open("a"))
        earlier_bytes = output.tell()
        process = subprocess.Popen(
            ["sh", "-c", WITH_WATCHDOG, "server", *self._command(port, ranks_port, private)],
            env=self._environment(devices),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # so that Ctrl-C lets the step finish
        )
        self.callback(_end, process)
        self._servers.append(_Started(f"http://127.0.0.1:{port}", process, log, earlier_bytes))

    def _command(self, port: int, ranks_port: int, private: Path) -> list[str]:
        """The user's command, with the options that it has not set, and those that it may not."""
        settings, share = self._config.server, self._placement.memory_share
        options = [f"--dtype={self._dtype}"]
        options += [ROUTES_FLAG] * self._config.rollout.replay_routing
        fixed = ["--host=127.0.0.1", f"--port={port}"]
        if self._config.rollout.source == "vllm":
            command = settings.command or ["vllm", "serve"]
            options += [f"--tensor-parallel-size={settings.tensor_parallel}"]
            options += ["--logprobs-mode=processed_logprobs"]
            # By default vLLM refuses to start unless its cache holds the model's whole context.
            # With `auto` it takes the longest that fits, and the run asks it for that limit.
            options += ["--max-model-len=auto"]
            options += [f"--max-num-seqs={self._placement.max_sequences or settings.concurrency}"]
            options += [Vllm.MASK_FLAG] * self._config.rollout.truncates
            if settings.weight_sync == "collective":
                options += ['--weight-transfer-config={"backend": "nccl"}']
            if share:
                options += ["--enable-sleep-mode", f"--gpu-memory-utilization={share}"]
            options += [f"--hf-overrides={UNTIED}"] * self._untie
            fixed += [f"--middleware={vllm_middleware.IMPORT_PATH}", str(self._model)]
        else:
            command = settings.command or [sys.executable, "-m", "sglang.launch_server"]
            options += [f"--tp-size={settings.tensor_parallel}"]
            # Left to choose, two that start together may draw the same port. One with replicas
            # must choose, since it would give ours to each.
            if not any(word.startswith(("--dp", "--data-parallel")) for word in command):
                options += [f"--nccl-port={ranks_port}"]
            if share:
                options += ["--enable-memory-saver", f"--mem-fraction-static={share}"]
            options += [f"--json-model-override-args={UNTIED}"] * self._untie
            # SGLang reads this key from no variable, and `ps` shows a command line to everyone.
            file = private / "key.yaml"
            file.write_text(json.dumps({"api-key": self.secrets[Sglang.KEY.variable]}))
            fixed += [f"--model-path={self._model}", "--config", str(file)]
        groups = [[option] for option in options]
        if self._lora:
            groups += (
                DIALECTS[self._config.rollout.source].adapter_options(self._lora, bool(share)) or ()
            )
        given = {word.partition("=")[0].replace("_", "-") for word in command}
        missing = (group for group in groups if group[0].partition("=")[0] not in given)
        return [*command, *itertools.chain(*missing), *fixed]

    def _await(self, server: _Started) -> None:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + SECONDS_TO_START
        while server.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), opener.open(f"{server.url}/health", timeout=30):
                return
            time.sleep(0.2)
        status = server.process.poll()
        what = (
            f"was not up after {SECONDS_TO_START} s" if status is None else f"ended with {status}"
        )
        raise RunError(
            f"{self._log_of(server)}\nthe server {what} as it started. "
            "server.command sets what starts it"
        )

    def _log_of(self, server: _Started) -> str:
        text = server.log.read_bytes()[server.earlier_bytes :].decode(errors="replace")
        end = "\n".join(text.splitlines()[-LOG_LINES:])
        for key in self._keys:
            end = key.removed_from(end, self.secrets)
        return f"the end of {server.log}:\n{end}"


def missing_program(config: Config) -> str | None:
    """What would start the run's own servers, if this machine does not have it."""
    if not config.server.command and config.rollout.source == "sglang":
        return None if importlib.util.find_spec("sglang") else "sglang"
    program = (config.server.command or ["vllm"])[0]
    return None if shutil.which(program) else program


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.stdin is None or process.stdin.closed:
        return  # It was ended before, and its id may now be another process's.
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)  # lets a container's client end its container
        process.wait(SECONDS_TO_END)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
