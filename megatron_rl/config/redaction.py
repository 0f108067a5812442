"""Formats a setting's value for a page that may be shared, with anything like a credential hidden.

A saved config already hides the options that are named exactly like credentials. It must keep the
rest, to repeat the run. A page needs no exact values, so it hides more.
"""

import json
import re
import shlex
from typing import Any

from megatron_rl.config.hooks import HIDDEN

_CREDENTIAL = (
    r"(?:keys?|token|secrets?|pass(?:word|wd|phrase)|pwd|auth|authorization|credentials?|cookie)"
)
_CREDENTIAL_NAME = re.compile(rf"{_CREDENTIAL}$", re.IGNORECASE)
_VALUE = r"""(?:(?:bearer|basic)\s+)?(?:"[^"]*"|'[^']*'|\S+)"""
# Each pattern matches a credential within a text. Its first group is kept, and the rest is hidden.
_CREDENTIALS_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^/\s]+(?=@)",  # a URL's user name and password
        r"(https?://[^/\s?#]+/)(?!(?:v1/?)?(?:[\s'\"]|$))[^\s'\"]+",  # a web address's path
        r"(://[^\s?#]+[?#])[^\s'\"]+",  # a URL's query
        rf"(--[\w-]*{_CREDENTIAL}\s+){_VALUE}(?:\s+[^\s-]\S*)*",  # --api-key VALUE VALUE
        rf"""({_CREDENTIAL}["']?\s*[=:]\s*){_VALUE}""",  # HF_TOKEN=VALUE or "api_key": VALUE
        r"(\bbearer\s+)\S+",
        r"()\b(?:sk-[\w-]{16,}|hf_[a-z\d]{30,})",  # the keys of OpenAI, Anthropic and Hugging Face
    )
]


def redacted_text(key: str, value: Any) -> str:
    """Return a setting's value as text, with `<hidden>` in the place of possible credentials.

    Args:
        key: The setting's dotted key.
        value: Its value, as in a config's JSON dump.

    Example:
        >>> redacted_text("server.command", ["vllm", "serve", "--api-key", "abc"])
        'vllm serve --api-key <hidden>'
    """
    if key == "server.command" and value:
        value = shlex.join(value)
    redacted = _redact(value)
    if isinstance(redacted, str) and redacted:
        return redacted
    return json.dumps(redacted, ensure_ascii=False)


def _redact(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: HIDDEN if _is_credential(name, item) else _redact(item)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return list(map(_redact, value))
    if isinstance(value, str):
        for pattern in _CREDENTIALS_IN_TEXT:
            value = pattern.sub(rf"\1{HIDDEN}", value)
    return value


def _is_credential(name: str, value: Any) -> bool:
    return bool(_CREDENTIAL_NAME.search(name)) and not isinstance(value, bool | None)
