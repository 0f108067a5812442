"""Printing warnings, and escaping control characters in text that goes to the terminal.

Messages quote responses, rows of data and servers' replies, and any of those can hold control
codes that a terminal would obey. So every warning, error and line of output goes through
`escape_control_codes` when it is shown, and code that builds a message need not escape it.
"""

import contextlib
import logging
import os
import re
import sys
import warnings

# This matches the control characters of ASCII and Latin-1 except tab and line feed, the characters
# that reverse the direction of text, and lone surrogates, which cannot be encoded.
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_codes(text: str) -> str:
    r"""Return `text` with each control character replaced by its escape, such as `\x1b`."""
    return _CONTROL_CODE.sub(lambda code: ascii(code[0])[1:-1], text)


def quieten_libraries(rank: int) -> None:
    """Hide Megatron's notes on missing packages, and all libraries' warnings beyond rank 0.

    Call it only in a process of our own, and before torch is imported.
    """
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    warnings.filterwarnings("ignore", module=r"(megatron|torch)\.")
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    logging.getLogger("megatron").setLevel(logging.ERROR)
    if rank != 0:
        warnings.simplefilter("ignore")
        os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    elif not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def hide_megatron_warnings() -> None:
    """Hide Megatron's warnings in a user's process, where the user's own filters take precedence.

    Megatron warns of each optional package that is missing. Our summary names what is used.
    """
    warnings.filterwarnings("ignore", module=r"megatron\.", append=True)


class WarningHandler(logging.Handler):
    """A logging handler that prints the package's warnings, escaped and prefixed by `warning:`.

    If a script has set up logging, its own handlers get the escaped record, and this one prints
    nothing.
    """

    def emit(self, record: logging.LogRecord) -> None:
        """Escape a log record's message in place, and print it unless another handler will."""
        record.msg = escape_control_codes(record.getMessage())
        record.args = ()
        logger = logging.getLogger("megatron_rl")
        goes_to_root = logger.propagate and logging.root.handlers
        if not goes_to_root and logger.handlers == [self]:
            # sys.stderr is looked up each time, since the live display replaces it.
            with contextlib.suppress(OSError):
                print(f"warning: {record.msg}", file=sys.stderr)
