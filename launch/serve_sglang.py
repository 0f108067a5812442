"""Run `python -m sglang.launch_server`, with its --api-key taken from SGLANG_API_KEY.

SGLang reads only its admin key from the environment, and `ps` shows a command line to everyone.
"""

import os
import runpy
import sys

if __name__ == "__main__":
    if key := os.environ.get("SGLANG_API_KEY", "").strip():
        sys.argv.append(f"--api-key={key}")
    runpy.run_module("sglang.launch_server", run_name="__main__")
