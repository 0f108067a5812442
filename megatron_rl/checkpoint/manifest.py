"""What makes a `torch_dist` folder ours: a format version, checksums and the run's progress."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from megatron_rl.runtime.errors import UserError

MANIFEST = "megatron_rl.json"
HF_ASSETS = "huggingface"
# Version 2 adds to a run's progress, whose data position may count prompts that do not fit.
# Version 3 adds the fingerprints of the weights that the run started from.
FORMAT_VERSION = 3


class DamagedCheckpoint(UserError):
    """A file is missing or has changed, so a resume falls back to an older checkpoint."""


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's `megatron_rl.json`, which is written after all its other files."""

    checksums: dict[str, int]
    """The CRC-32 of each file."""
    progress: dict[str, Any] = field(default_factory=dict)
    """Empty for a converted model."""
    unstacked_experts: bool = False
    """The model came with each expert's tensors apart, in a family that stacks them."""

    def write(self, folder: Path) -> None:
        version = FORMAT_VERSION if self.progress else 1
        fields = {name: value for name, value in asdict(self).items() if value is not False}
        text = json.dumps({"format_version": version, **fields}, indent=2)
        (folder / MANIFEST).write_text(text + "\n")

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            if (version := fields["format_version"]) in range(1, FORMAT_VERSION + 1):
                return cls(fields["checksums"], fields["progress"], "unstacked_experts" in fields)
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{folder / MANIFEST} is missing or damaged") from error
        raise UserError(f"{folder} has format version {version}, which needs a newer megatron_rl")

    def verify(self, folder: Path, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the files."""
        for name in sorted(self.checksums)[rank::ranks]:
            if not (folder / name).exists():
                raise DamagedCheckpoint(f"{folder / name} is missing")
            if _crc32(folder / name) != self.checksums[name]:
                raise DamagedCheckpoint(f"{folder / name} does not match its checksum")


def checksums(folder: Path, paths: Iterable[Path]) -> dict[str, int]:
    """The CRC-32 of each of these that is a file, by its path within the folder."""
    return {str(path.relative_to(folder)): _crc32(path) for path in paths if path.is_file()}


def _crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while piece := file.read(2**22):
            value = zlib.crc32(piece, value)
    return value
