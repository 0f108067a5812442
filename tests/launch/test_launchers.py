"""Training under torchrun and DeepSpeed's launcher, and how a rank learns its place in a job."""

from pathlib import Path

import pytest

from megatron_rl import UserError
from megatron_rl.runtime import launcher
from tests.support import commands
from tests.support.ports import free_port


@pytest.mark.slow
def test_the_torchrun_script_trains_on_two_nodes(job):
    cluster = {
        "NODES": "2",
        "RANKS_PER_NODE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "PATH": commands.path_with_forked_programs(),
    }
    command = "launch/torchrun.sh", job.path, "parallel.tensor=2"
    with commands.started(*command, NODE_RANK="1", **cluster) as second:
        first = commands.run(*command, NODE_RANK="0", **cluster)
        assert commands.finish(second).stdout == ""
    assert "on DP 2, TP (with SP) 2" in first.stdout
    job.assert_matches_reference()


@pytest.mark.slow
def test_the_deepspeed_script_trains_with_a_hostfile(job, tmp_path):
    (tmp_path / "hostfile").write_text("localhost slots=2\n")
    options = f"--no_ssh --node_rank 0 --master_addr 127.0.0.1 --master_port {free_port()}"
    result = commands.run(
        "launch/deepspeed.sh", tmp_path / "hostfile", job.path, LAUNCHER_OPTIONS=options
    )
    assert "on DP 2" in result.stdout
    job.assert_matches_reference()


@pytest.mark.slow
def test_the_torchrun_script_runs_verify(job):
    result = commands.run(
        "launch/torchrun.sh",
        job.path,
        "parallel.pipeline=2",
        RANKS_PER_NODE="2",
        COMMAND="verify",
        PATH=commands.path_with_forked_programs(),
    )
    assert "model.layers.1.mlp.down_proj.bias" in result.stdout
    assert result.stdout.count("verified") == 1


@pytest.mark.slow
def test_the_megatron_loop_example_runs_under_torchrun(rollout_file):
    launch = *commands.TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    example = "examples/megatron_loop.py", rollout_file("single_turn"), "--tensor", 2
    assert commands.run(*launch, *example).stdout.count("'kept_tokens'") == 3


@pytest.mark.slow
@pytest.mark.xdist_group("deepspeed")  # DeepSpeed compiles an extension on its first use.
def test_the_deepspeed_loop_example_runs_under_deepspeed(tiny_model, rollout_file, tmp_path):
    port = free_port()
    launch = "deepspeed", "--master_addr=127.0.0.1", f"--master_port={port}", "--num_gpus=2"
    example = "examples/deepspeed_loop.py", tiny_model(), rollout_file("single_turn")
    output = commands.run(*launch, *example, "--save", tmp_path).stdout
    # On a CPU, DeepSpeed leaves 66 MiB of shared memory behind for each rank.
    for buffer in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_127.0.0.1_{port}_*"):
        buffer.unlink()
    assert output.count("'kept_tokens'") == 3
    assert (tmp_path / "latest").exists()


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("n[01-02]", "n01"),
        ("a7,b[1-3]", "a7"),
        ("r[2,5]n[08-09,12],x1", "r2n08"),
        ("gpu-1", "gpu-1"),
    ],
)
def test_under_srun_the_master_is_the_first_node(nodes, first):
    variables = {"SLURM_STEP_NODELIST": nodes, "SLURM_JOB_ID": "7"}
    assert launcher.rendezvous(variables)["MASTER_ADDR"] == first


def test_a_missing_master_address_is_an_error():
    with pytest.raises(UserError, match="MASTER_ADDR"):
        launcher.rendezvous({})


def test_a_batch_script_is_one_process_and_torchruns_variables_override_slurms():
    batch = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"}
    assert launcher.rank_info(batch).world_size == 1
    step = batch | {"SLURM_STEP_NUM_TASKS": "2", "RANK": "9", "WORLD_SIZE": "16", "LOCAL_RANK": "1"}
    assert launcher.rank_info(step) == (9, 16, 1)
