"""Check the chat template files in a model's folder that Transformers' tokenizer does not read."""

from pathlib import Path
from typing import Any

from megatron_rl.runtime.errors import read_settings, warn_once


def reconcile_template_files(tokenizer: Any, folder: Path) -> None:
    """Use a processor's template if the tokenizer has none, and warn of any other unused one.

    Models with a vision tower may keep their template in `chat_template.json`, where servers find
    it. A template in `tokenizer_config.json` is not read if `chat_template.jinja` exists.
    """
    found = {path: path.read_text("utf-8", "replace") for path in sorted(folder.glob("*.jinja"))}
    for path in (folder / "chat_template.json", folder / "tokenizer_config.json"):
        source = read_settings(path).get("chat_template") if path.exists() else None
        if isinstance(source, str):
            found[path] = source
    if not getattr(tokenizer, "chat_template", None) and folder / "chat_template.json" in found:
        tokenizer.chat_template = found[folder / "chat_template.json"]
    loaded = getattr(tokenizer, "chat_template", None) or ""
    in_use = {text.strip() for text in (loaded.values() if isinstance(loaded, dict) else [loaded])}
    for path, source in found.items():
        if source.strip() not in in_use:
            warn_once(
                f"the chat template in {path.name} is not used. To use it, save it as "
                "chat_template.jinja, or give it as data.chat_template_kwargs.chat_template",
                str(path),
            )
