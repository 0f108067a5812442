"""A real server gets the adapter alone where it can take it, and merged weights otherwise."""

import pytest

from tests.servers.processes import ADAPTER_FLAGS, Server
from tests.servers.training import REAL, SIZES, assert_on_policy, config_for, train
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.runs import read_metrics


def sent_adapter(config):
    return (config.output_dir / "server_weights" / "adapter_config.json").exists()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", REAL)
def test_after_each_sync_each_tokens_ratio_is_1(kind, prompts, tmp_path):
    model = models.save(
        "qwen3", tmp_path / "model", **SIZES, use_sliding_window=False, attention_bias=False
    )
    start = models.save_adapter(model, tmp_path, ["q_proj", "v_proj", "down_proj"])
    with Server(kind, model, tmp_path / "server.log", flags=ADAPTER_FLAGS[kind]) as server:

        def run(name, lora, **changes):
            config = config_for(server, prompts, tmp_path / name, model={"lora": lora}, **changes)
            run_ranks(2, train, config)
            return config

        for name, lora in (("fresh", {"rank": 3}), ("given", {"path": start})):
            config = run(name, lora, parallel={"tensor": 2})
            assert sent_adapter(config)
            assert_on_policy(config.output_dir)

        # Requests are under way as each adapter arrives.
        ahead = {"max_staleness": 1, "max_new_tokens": 60}
        steps = read_metrics(run("ahead", {}, rollout=ahead, train={"steps": 5}).output_dir)
        assert max(step["staleness"] for step in steps) > 0

        # The second follows merged weights, beneath which an adapter would be wrong.
        for name, lora in (("too large", {"rank": 17}), ("after", {"rank": 3})):
            config = run(name, lora)
            assert not sent_adapter(config)
            assert_on_policy(config.output_dir)
