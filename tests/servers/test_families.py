"""Real servers load our names of weights: untied embeddings, Qwen3's norms, and experts."""

import pytest

from tests.servers.processes import Server
from tests.servers.training import REAL, SIZES, assert_on_policy, config_for, train
from tests.support import models
from tests.support.ranks import run_ranks

# As in the released Qwen3 models. vLLM ignores the bias of their attention's output.
DESIGNS = {
    "qwen3": {"use_sliding_window": False, "attention_bias": False},
    "qwen3_moe_normed": {"moe_intermediate_size": 64, "num_hidden_layers": 2},
}


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("kind", REAL)
def test_after_each_sync_by_each_transport_each_tokens_ratio_is_1(kind, design, prompts, tmp_path):
    model = models.save(design, tmp_path / "model", **SIZES | DESIGNS[design])
    layout = {"expert": 2} if "moe" in design else {"pipeline": 2}
    with Server(kind, model, tmp_path / "server.log") as server:
        for sync in ("disk", "collective"):
            config = config_for(server, prompts, tmp_path / sync, sync, parallel=layout)
            run_ranks(2, train, config)
            assert_on_policy(config.output_dir)
