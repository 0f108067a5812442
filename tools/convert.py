"""Convert a model between Hugging Face and Megatron formats. This runs `megatron-rl convert`."""

import sys

from megatron_rl.commands.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "convert")
    main()
