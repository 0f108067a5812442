"""A checkpoint is copied to host memory only if every limit leaves room for the run as well."""

import resource
from unittest import mock

import psutil
import pytest

from megatron_rl.runtime import host_memory
from megatron_rl.runtime.host_memory import MemoryRequest, describe_shortage

GB = 10**9


@pytest.mark.parametrize(
    ("hosts", "below_peak", "fits"),
    [("ab", 0, True), ("aa", 0, False), ("ab", 6, True), ("ab", 7, False)],
)
def test_the_ranks_of_a_host_share_its_memory_and_keep_a_margin(hosts, below_peak, fits):
    requests = [MemoryRequest(4 * GB, below_peak * GB, {host: 10 * GB}) for host in hosts]
    shortage = describe_shortage(requests)
    assert shortage is None if fits else shortage.startswith("a has 10 GB left")


@pytest.mark.parametrize(
    ("line", "mount", "limit_file", "no_limit", "usage_file", "prefix"),
    [
        ("0::/job/task", "", "memory.max", "max", "memory.current", ""),
        (
            "4:memory:/job/task",
            "memory",
            "memory.limit_in_bytes",
            2**63 - 4096,
            "memory.usage_in_bytes",
            "total_",
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_the_limit_of_a_parent_cgroup_counts_and_its_file_cache_is_free(
    line, mount, limit_file, no_limit, usage_file, prefix, tmp_path, monkeypatch
):
    for group, limit in {"job": 1000, "job/task": no_limit}.items():
        (folder := tmp_path / mount / group).mkdir(parents=True)
        (folder / limit_file).write_text(f"{limit}\n")
        (folder / usage_file).write_text("900\n")
        (folder / "memory.stat").write_text(f"{prefix}active_file 20\n{prefix}inactive_file 300\n")
    (tmp_path / "own").write_text(f"3:cpu:/other\n{line}\n")
    monkeypatch.setattr(host_memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "CGROUP_MOUNTS", tmp_path)
    assert min(MemoryRequest.of(1).available.values()) == 420


def test_a_limit_on_the_address_space_counts():
    limit = psutil.Process().memory_info().vms // 2
    with mock.patch.object(resource, "getrlimit", return_value=(limit, limit)):
        request = MemoryRequest.of(1)
    assert "ulimit -v" in describe_shortage([request._replace(below_peak=0)])
