"""The check that an inference server is no older than the release that is tested."""

import re
from dataclasses import dataclass

from megatron_rl.runtime.errors import UserError


@dataclass(frozen=True)
class OldestRelease:
    """The oldest supported release of vLLM or SGLang.

    Older releases lack routes that a run calls, and silently ignore some fields of its requests.
    """

    name: str
    version: str
    version_route: str
    """A GET of this route returns the server's version, in the field `version`."""

    @property
    def upgrade_advice(self) -> str:
        """Return the sentence that tells a user how to upgrade a server to this release."""
        requirement = f"{self.name.lower()}>={self.version}"
        return f"run `pip install --upgrade '{requirement}'` in its environment, and restart it"

    def check(self, server_version: str, url: str) -> None:
        """Raise a `UserError` if the server at `url` reports a version older than this release.

        A release candidate counts as its release. A build from source that does not know its
        version, and reports for example `dev` or `0.0.0.dev0`, is accepted.
        """
        numbers = _release_numbers(server_version)
        if any(numbers) and numbers < _release_numbers(self.version):
            raise UserError(
                f"{url} runs {self.name} {server_version}, and megatron_rl needs {self.version} "
                f"or newer: {self.upgrade_advice}"
            )


def _release_numbers(version: str) -> tuple[int, ...]:
    """Return the three numbers that begin a version, or none if it does not begin with three."""
    match = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()
