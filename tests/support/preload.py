"""The imports that the fork server of `tests.support.ranks` makes once, on behalf of every rank."""

import os
import warnings

from megatron_rl.runtime.imports import without_collection

# CUDA does not survive a fork. Tests that need a GPU start their ranks in another way.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
warnings.simplefilter("ignore")

with without_collection():
    import pytest  # noqa: F401
    from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401

    from tests.support import transformer_engine_on_cpu

    transformer_engine_on_cpu.install_if_asked()

    import megatron_rl.commands.verify
    import megatron_rl.library.train
    import megatron_rl.orchestrator.loop
    import tests.support.algorithms
    import tests.support.compare  # noqa: F401

    megatron_rl.adapt_megatron_to_cpu()
