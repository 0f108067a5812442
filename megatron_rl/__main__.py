"""Run the command line as `python -m megatron_rl`, which is how torchrun starts each rank."""

from megatron_rl.commands.cli import main
from megatron_rl.runtime.outcome import reporting_to_the_launch_script

if __name__ == "__main__":
    with reporting_to_the_launch_script():
        main()
