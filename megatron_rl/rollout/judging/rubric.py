"""Read the user's rubric for a judge, and fill in its placeholders."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from megatron_rl.data.files.text import check_text, open_text
from megatron_rl.runtime.errors import UserError

MAX_RUBRIC_CHARACTERS = 1_000_000
# A rubric may name these, besides the columns of the data.
STANDARD_PLACEHOLDERS = ("prompt", "response", "transcript")

# Braces around anything but a name are plain text, so a rubric can show JSON or `\frac{1}{2}`.
# A name may have spaces and combining accents, as a spreadsheet's heading may.
_NAME = r"(?=[^\W\d])[\w\u0300-\u036f.-]+(?:[ \xa0][\w\u0300-\u036f.-]+)*"
_PLACEHOLDER = re.compile(rf"\{{\{{\s*(?P<literal>{_NAME})\s*\}}\}}|\{{\s*(?P<name>{_NAME})\s*\}}")


class Rubric:
    """The instructions for a judge: a text with placeholders such as `{response}`.

    `{{name}}` stands for the text `{name}`. A rubric that shows neither the response nor the
    transcript gets the transcript at its end.

    Args:
        path: The text file that holds the rubric.

    Raises:
        UserError: The file is missing, empty, too long or not text.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._text = _read(path)
        if not {"response", "transcript"} & self.names:
            self._text += "\n\n{transcript}"

    @property
    def names(self) -> set[str]:
        """Return the names of the rubric's placeholders."""
        return {match["name"] for match in _PLACEHOLDER.finditer(self._text) if match["name"]}

    def check(self, columns: Collection[str], origin: str) -> None:
        """Raise a `UserError` that names the line of the first placeholder that is a mistake.

        Args:
            columns: The data set's columns, other than the prompt.
            origin: Names the data set in the message.
        """
        known = [*STANDARD_PLACEHOLDERS, *columns]
        for match in _PLACEHOLDER.finditer(self._text):
            name = match["name"]
            if match["literal"] in known:
                problem = f"write `{match[0]}` with single braces, or the judge will not see it"
            elif name and name not in known:
                choices = ", ".join(f"{{{choice}}}" for choice in known)
                problem = (
                    f"unknown placeholder `{match[0]}`. With {origin}, the rubric can use "
                    f"{choices}. To show the braces themselves, write {{{match[0]}}}"
                )
            else:
                continue
            line = self._text.count("\n", 0, match.start()) + 1
            raise UserError(f"{self._path}:{line}: {problem}")

    def fill(self, quoted: Mapping[str, str]) -> str:
        """Return the rubric with each placeholder's text between tags of the placeholder's name.

        There is only one pass over the rubric, so braces in the inserted texts mean nothing.

        Args:
            quoted: The text for each of `names`, which the caller has escaped.
        """

        def replacement(match: re.Match[str]) -> str:
            name = match["name"]
            return f"<{name}>{quoted[name]}</{name}>" if name else match[0][1:-1]

        return _PLACEHOLDER.sub(replacement, self._text)


def _read(path: str) -> str:
    try:
        with open_text(Path(path).expanduser(), gzipped=False) as file:
            text = file.read(MAX_RUBRIC_CHARACTERS + 1)
    except OSError as error:
        raise UserError(
            f"cannot read the judge's rubric {path!r:.200}: {error.strerror}. The option `prompt` "
            "is the path of a text file"
        ) from error
    except UnicodeError as error:
        raise UserError(f"{path}: the text is damaged; save the file as UTF-8") from error
    check_text(text, path)
    if len(text) > MAX_RUBRIC_CHARACTERS:
        raise UserError(f"{path}: a rubric may have at most {MAX_RUBRIC_CHARACTERS:,} characters")
    if not text.strip():
        raise UserError(f"{path} is empty: write in it how the judge should grade a response")
    return text.rstrip()
