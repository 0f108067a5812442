"""What the user reads on the terminal: how a warning is printed, and how quoted text is made safe.

Messages quote responses, rows of data and servers' replies, and any of those can hold control
codes that a terminal would obey. So every warning, error and line of output goes through
`escape_control_codes` as it is shown, and the code that writes a message need not think of it.
"""

import contextlib
import logging
import re
import sys

# ASCII's and Latin-1's control characters except the tab and the line feed, the characters that
# reverse the direction of text, and halves of characters, which cannot be encoded.
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_codes(text: str) -> str:
    r"""Write each control character as its escape sequence, such as `\x1b`."""
    return _CONTROL_CODE.sub(lambda code: ascii(code[0])[1:-1], text)


class WarningHandler(logging.Handler):
    """Escapes each of the package's log records, and prints it with the prefix `warning:`.

    If a script has set up logging, its own handlers get the escaped record, and this one prints
    nothing.
    """

    def emit(self, record: logging.LogRecord) -> None:
        record.msg = escape_control_codes(record.getMessage())
        record.args = ()
        logger = logging.getLogger("megatron_rl")
        goes_to_root = logger.propagate and logging.root.handlers
        if not goes_to_root and logger.handlers == [self]:
            # sys.stderr is looked up each time, since the live display replaces it.
            with contextlib.suppress(OSError):
                print(f"warning: {record.msg}", file=sys.stderr)
