"""A folder that is added to the PYTHONPATH of a vLLM server, so it holds nothing else."""

from pathlib import Path

FOLDER = Path(__file__).parent
IMPORT_PATH = "megatron_rl_vllm_auth.RequireApiKey"
"""The value for vLLM's `--middleware` option."""
