"""The API keys of inference servers: sending them, hiding them, and explaining a rejection."""

from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus

from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.server_keys import VARIABLES

Secrets = Mapping[str, str]
"""This mapping holds the values of API keys, by the name of their environment variable."""


@dataclass(frozen=True)
class Key:
    """The names under which a server's API key is set. The value is kept apart, in `Secrets`."""

    variable: str
    """The trainer reads the key from this environment variable."""
    flag: str
    """The server takes the same key in this command-line option."""

    def __post_init__(self) -> None:
        # Only the variables in that list are removed from the environment of users' code.
        assert self.variable in VARIABLES, f"{self.variable} would reach users' code"

    def headers(self, secrets: Secrets) -> dict[str, str]:
        """Return the HTTP header that carries this key, or no header if `secrets` lacks the key.

        Raises:
            UserError: The key has a character that is not printable ASCII.
        """
        value = self._value(secrets)
        if not (value.isascii() and value.isprintable()):
            raise UserError(
                f"{self.variable} holds a character that an HTTP header cannot carry: "
                "use a key of printable ASCII characters"
            )
        return {"Authorization": f"Bearer {value}"} if value else {}

    def redact(self, text: str, secrets: Secrets) -> str:
        """Return `text` with the key's value replaced by the name of its variable.

        Apply this before showing a server's log or reply. A proxy's error page, for example, may
        quote the request's headers.
        """
        value = self._value(secrets)
        return text.replace(value, f"${self.variable}") if value else text

    def remedy(self, status: int, secrets: Secrets) -> str:
        """Return advice for a user whose request with this key got the HTTP status 401 or 403."""
        if status == HTTPStatus.FORBIDDEN:
            return f"start the server with {self.flag}, and set {self.variable} to the same key"
        if self._value(secrets):
            return f"the key in {self.variable} is wrong: it must be the server's {self.flag}"
        return f"{self.variable} is not set: set it to the server's {self.flag}"

    def _value(self, secrets: Secrets) -> str:
        return secrets.get(self.variable, "").strip()
