"""The location of the middleware that makes vLLM check its API key on every route.

This folder is added to the PYTHONPATH of vLLM servers, so it must hold no other module.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
IMPORT_PATH = "megatron_rl_vllm_auth.RequireApiKey"
"""vLLM takes this import path in its `--middleware` option."""
