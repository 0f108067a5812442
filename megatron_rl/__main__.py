"""Run the command line as `python -m megatron_rl`, which is how torchrun starts each rank."""

from megatron_rl.commands.cli import main

if __name__ == "__main__":
    main()
