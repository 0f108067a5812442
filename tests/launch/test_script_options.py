"""The launch scripts give srun, deepspeed and vllm the right arguments.

Those programs are replaced by stand-ins that only record their arguments.
"""

import json
import sys

import pytest

from tests.support import commands

RECORDER = """
import json, os, sys, time
from pathlib import Path

folder = Path(os.environ["RECORDS"])
is_server = any(word.endswith("/serve.sh") for word in sys.argv)
partial = folder / f"{os.getpid()}.partial"
partial.write_text(json.dumps(sys.argv[1:]))
partial.rename(folder / ("server.json" if is_server else "other.json"))
if is_server:
    time.sleep(600)
"""
STAND_INS = {
    **dict.fromkeys(("srun", "deepspeed", "vllm"), f"#!{sys.executable}{RECORDER}"),
    "scontrol": "#!/bin/sh\necho node0; echo node1",
    "curl": '#!/bin/sh\nuntil test -e "$RECORDS/server.json"; do sleep 0.05; done',
    "getent": "#!/bin/sh\ncase $2 in debian) echo 127.0.1.1;; *) echo 10.0.0.7;; esac",
}
WITH_SERVERS = "bash", "launch/slurm_with_servers.sbatch", "config.yaml"


@pytest.fixture
def launch(tmp_path):
    """Return a function that runs a launch script with the stand-in programs first in PATH.

    The function returns the script's standard error, and a dict of recorded argument lists. Its
    key `server` is for the `srun` that starts a server, and `other` is for any other program.
    """
    folder = tmp_path / "bin"
    folder.mkdir()
    for name, text in STAND_INS.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[0-1]", "SERVER": "vllm", "MODEL": "m"}
    job |= {"RECORDS": str(folder), "PATH": f"{folder}:{commands.environment()['PATH']}"}

    def run(*command, **variables):
        errors = commands.run(*command, **job, **variables).stderr
        return errors, {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}

    return run


def value_of(option, arguments):
    """Return the argument that follows `option`, or None if the option is absent."""
    return arguments[arguments.index(option) + 1] if option in arguments else None


def test_quoted_options_are_not_split_and_are_not_expanded(launch, tmp_path):
    options = """--weight-transfer-config '{"backend": "nccl"}' --name "$HOME *" a\\ b"""
    words = ["--weight-transfer-config", '{"backend": "nccl"}', "--name", "$HOME *", "a b"]
    _, started = launch(*WITH_SERVERS, tmp_path / "run", SERVER_OPTIONS=options)
    assert started["server"][-5:] == words

    (tmp_path / "hostfile").touch()
    _, started = launch("launch/deepspeed.sh", tmp_path / "hostfile", LAUNCHER_OPTIONS=options)
    assert started["other"][2:7] == words


def test_an_unmatched_quote_ends_the_job_before_anything_starts(launch, tmp_path):
    errors, started = launch(*WITH_SERVERS, tmp_path / "run", SERVER_OPTIONS="--a 'b", status=2)
    assert "cannot split SERVER_OPTIONS" in errors
    assert not started


@pytest.mark.parametrize(
    ("variables", "server_image"),
    [
        ({}, "trainer.sqsh"),
        ({"SERVER_CONTAINER_IMAGE": "vllm.sqsh"}, "vllm.sqsh"),
        ({"SERVER_CONTAINER_IMAGE": ""}, None),
    ],
)
def test_containers_mount_the_target_of_a_linked_output_folder(
    variables, server_image, launch, tmp_path
):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "link").symlink_to("scratch")
    output_dir = tmp_path.resolve() / "scratch" / "run"
    variables = variables | {"CONTAINER_IMAGE": "trainer.sqsh", "CONTAINER_MOUNTS": "/data:/data"}
    _, started = launch(*WITH_SERVERS, tmp_path / "link" / "run", **variables)

    mounts = f"{commands.ROOT}:{commands.ROOT},{output_dir}:{output_dir},/data:/data"
    trainer = started["other"]
    assert value_of("--container-image", trainer) == "trainer.sqsh"
    assert value_of("--container-mounts", trainer) == mounts
    assert f"output_dir={output_dir}" in trainer
    assert value_of("--container-image", started["server"]) == server_image
    assert value_of("--container-mounts", started["server"]) == (mounts if server_image else None)


def replace_programs(folder, **programs):
    """Replace stand-ins of the `launch` fixture with lines of shell. scontrol logs each requeue."""
    programs["scontrol"] = 'test "$1" = requeue && echo "requeued $2" >&2 || echo node0'
    for name, line in programs.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{line}")
        (folder / "bin" / name).chmod(0o755)


def test_a_job_whose_nodes_do_not_answer_is_requeued_a_bounded_number_of_times(launch, tmp_path):
    replace_programs(tmp_path, srun="exit 1", squeue="echo RUNNING")
    command = "bash", "launch/slurm.sbatch", "config.yaml", tmp_path / "run"
    outputs = [launch(*command, MAX_RESTARTS="2", status=1)[0] for _ in range(3)]
    assert ["requeued 7" in output for output in outputs] == [True, True, False]
    assert not list((tmp_path / "run").iterdir())


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_the_time_limit_requeues_only_a_run_that_can_resume(has_checkpoint, launch, tmp_path):
    run = tmp_path / "run"
    (run / "checkpoints" / ("step_1" if has_checkpoint else "")).mkdir(parents=True)
    (run / "metrics.jsonl").write_text("{}\n")
    replace_programs(tmp_path, srun=f"kill -USR1 $PPID; until rm {run}/STOP; do sleep 0.05; done")
    errors, _ = launch("bash", "launch/slurm.sbatch", "config.yaml", run)
    assert ("requeued 7" in errors) == has_checkpoint


@pytest.mark.parametrize(
    ("host", "bound"), [("node7", "node7"), ("debian", "0.0.0.0"), ("127.0.0.1", "127.0.0.1")]
)
def test_a_server_listens_where_other_nodes_can_reach_it(host, bound, launch):
    _, started = launch("launch/serve.sh", "vllm", "m", host, 8000, 2, VLLM_API_KEY="secret")
    assert value_of("--host", started["other"]) == bound
    assert "secret" not in str(started)


def test_vllm_does_not_start_without_a_key(launch):
    command = "launch/serve.sh", "vllm", "m", "node7", 8000, 2
    errors, started = launch(*command, VLLM_API_KEY="", status=2)
    assert "set VLLM_API_KEY" in errors
    assert not started


def test_servers_can_start_from_another_model_than_the_trainer(launch, tmp_path):
    _, started = launch(*WITH_SERVERS, tmp_path / "run", SERVER_MODEL="m-fp8")
    assert "m-fp8" in started["server"]
    assert "model.path=m" in started["other"]


@pytest.mark.parametrize(
    ("requeues", "text", "is_kept"), [("0", "", False), ("1", "time limit", False), ("1", "", True)]
)
def test_a_requeued_job_keeps_only_the_users_stop_file(requeues, text, is_kept, launch, tmp_path):
    replace_programs(tmp_path, srun="exit 0")
    (tmp_path / "STOP").write_text(text)
    launch("bash", "launch/slurm.sbatch", "config.yaml", tmp_path, SLURM_RESTART_COUNT=requeues)
    assert (tmp_path / "STOP").exists() == is_kept
