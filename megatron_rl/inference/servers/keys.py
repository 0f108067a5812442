"""Servers' keys. Each is read from the environment when it is sent, and is kept nowhere."""

import os
from dataclasses import dataclass
from http import HTTPStatus

from megatron_rl.runtime.errors import UserError


@dataclass(frozen=True)
class Key:
    """Where a key is found, and never its value."""

    variable: str
    flag: str
    """The server's option for the same key."""

    def headers(self) -> dict[str, str]:
        value = self._value()
        # httpx would refuse it too, but quotes the header.
        if not (value.isascii() and value.isprintable()):
            raise UserError(f"{self.variable} holds a character that an HTTP header cannot carry")
        return {"Authorization": f"Bearer {value}"} if value else {}

    def removed_from(self, text: str) -> str:
        """A proxy's error page may quote the request."""
        return text.replace(value, f"${self.variable}") if (value := self._value()) else text

    def remedy(self, status: int) -> str:
        """For a request that was turned away as unauthorised or forbidden."""
        if status == HTTPStatus.FORBIDDEN:
            return f"start the server with {self.flag}, and set {self.variable} to the same key"
        if self._value():
            return f"the key in {self.variable} is wrong: it must be the server's {self.flag}"
        return f"{self.variable} is not set: set it to the server's {self.flag}"

    def _value(self) -> str:
        return os.environ.get(self.variable, "").strip()
