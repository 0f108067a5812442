"""What the fork server imports once, so that each rank need not."""

import gc
import os
import warnings

# The tests that want a GPU start their ranks through the command line.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
warnings.simplefilter("ignore")
gc.disable()

import pytest  # noqa: E402, F401
from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: E402, F401

import megatron_rl.verify.check  # noqa: E402
import tests.support.runs  # noqa: E402, F401

megatron_rl.adapt_megatron_to_cpu()
gc.freeze()
gc.enable()
