"""Servers' keys, and what to say when one is missing or wrong."""

from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus

from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.server_keys import VARIABLES

Secrets = Mapping[str, str]
"""Keys' values by their variable: those that a run was given, or made for its own servers."""


@dataclass(frozen=True)
class Key:
    """Where a key is found, and never its value."""

    variable: str
    flag: str
    """The server's option for the same key."""

    def __post_init__(self) -> None:
        assert self.variable in VARIABLES, f"{self.variable} would reach users' code"

    def headers(self, secrets: Secrets) -> dict[str, str]:
        value = self._value(secrets)
        if not (value.isascii() and value.isprintable()):
            raise UserError(f"{self.variable} holds a character that an HTTP header cannot carry")
        return {"Authorization": f"Bearer {value}"} if value else {}

    def removed_from(self, text: str, secrets: Secrets) -> str:
        """A proxy's error page may quote the request."""
        value = self._value(secrets)
        return text.replace(value, f"${self.variable}") if value else text

    def remedy(self, status: int, secrets: Secrets) -> str:
        """For a request that was turned away as unauthorised or forbidden."""
        if status == HTTPStatus.FORBIDDEN:
            return f"start the server with {self.flag}, and set {self.variable} to the same key"
        if self._value(secrets):
            return f"the key in {self.variable} is wrong: it must be the server's {self.flag}"
        return f"{self.variable} is not set: set it to the server's {self.flag}"

    def _value(self, secrets: Secrets) -> str:
        return secrets.get(self.variable, "").strip()
