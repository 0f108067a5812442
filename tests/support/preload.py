"""What the fork server imports once, so that each rank need not."""

import os
import warnings

from megatron_rl.runtime.imports import without_collection

# The tests that want a GPU start their ranks through the command line.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
warnings.simplefilter("ignore")

with without_collection():
    import pytest  # noqa: F401
    from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401

    from tests.support import transformer_engine_on_cpu

    transformer_engine_on_cpu.install_if_asked()

    import megatron_rl.commands.verify
    import megatron_rl.library.train
    import megatron_rl.orchestrator.start
    import tests.support.runs  # noqa: F401

    megatron_rl.adapt_megatron_to_cpu()
