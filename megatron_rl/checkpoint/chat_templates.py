"""Read the chat templates in a model's folder, and write a run's chat settings into them."""

import json
from pathlib import Path
from typing import Any

from megatron_rl.config.prompts import DataConfig
from megatron_rl.data.messages import parse_boolean_string
from megatron_rl.runtime.errors import read_settings

DEFAULT = "default"
TOOL_USE = "tool_use"
DEFAULT_FILE = "chat_template.jinja"
NAMED_FOLDER = "additional_chat_templates"
TOKENIZER_CONFIG = "tokenizer_config.json"
# Transformers' processors prefer this file to DEFAULT_FILE, and so do servers of vision models.
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
CONFIGS_WITH_A_TEMPLATE = (TOKENIZER_CONFIG, "processor_config.json")
# Transformers gives every template these variables, so the caller's choice cannot be detected.
SPECIAL_TOKENS = tuple(
    f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
)


def stored_templates(folder: Path) -> dict[str, str]:
    """Return the chat templates that Transformers' tokenizer finds in a model folder, by name."""
    files = {path.stem: path for path in sorted((folder / NAMED_FOLDER).glob("*.jinja"))}
    if (folder / DEFAULT_FILE).exists():
        files = {DEFAULT: folder / DEFAULT_FILE} | files
    if files:
        return {name: path.read_text("utf-8") for name, path in files.items()}
    return _templates_in_json(folder / TOKENIZER_CONFIG)


def as_one_template(templates: dict[str, str]) -> str | None:
    """Combine named chat templates into one that chooses between them as Transformers does.

    The result uses the `tool_use` template for a chat with tools, and `default` for any other chat.
    It is None if there is no `default` template.
    """
    if DEFAULT not in templates or TOOL_USE not in templates:
        return templates.get(DEFAULT)
    # Jinja drops a template's last newline, and Transformers drops the newline after a tag.
    with_tools, without_tools = (templates[name].removesuffix("\n") for name in (TOOL_USE, DEFAULT))
    return f"{{% if tools is not none %}}\n{with_tools}{{% else %}}\n{without_tools}{{% endif %}}"


def trained_templates(folder: Path, data: DataConfig) -> dict[str, str]:
    """Return chat templates that render a chat as the run did, without needing any arguments.

    Args:
        folder: The folder of the model that the run started from.
        data: The run's data settings. Their template variables and system prompt become defaults
            inside each template.

    Returns:
        The text of each template by name.
    """
    # A run uses the processor's template if the tokenizer has none.
    templates = stored_templates(folder) or _templates_in_json(folder / PROCESSOR_TEMPLATE_FILE)
    variables = dict(data.chat_template_kwargs)
    if chosen := variables.pop("chat_template", None):
        # The setting is a template's text or its name. It was used for chats with tools too.
        templates = {DEFAULT: templates.get(chosen, chosen)}
    preamble = "".join(
        _default_variable(name, value) for name, value in variables.items() if name.isidentifier()
    )
    if data.system_prompt is not None:
        preamble += _default_system_message(data.system_prompt)
    return {name: preamble + template for name, template in templates.items()}


def template_changes(folder: Path, templates: dict[str, str]) -> dict[str, str | None]:
    """Return the file changes after which a model folder has only the given chat templates.

    A folder can hold copies of a template in several files, and libraries prefer different ones.

    Args:
        folder: The model folder, which is only read.
        templates: The text of each template by name.

    Returns:
        The new text of each file by its path in the folder, or None for a file to leave out. The
        result is empty if all of the folder's copies of the templates are already right.
    """
    names = (*CONFIGS_WITH_A_TEMPLATE, PROCESSOR_TEMPLATE_FILE)
    copies = {name: found for name in names if (found := _templates_in_json(folder / name))}
    stored = stored_templates(folder)
    has_stale_copy = not all(copy.items() <= templates.items() for copy in copies.values())
    if not templates or (templates == stored and not has_stale_copy):
        return {}
    changes: dict[str, str | None] = {DEFAULT_FILE: None, PROCESSOR_TEMPLATE_FILE: None}
    changes |= {_template_path(name): None for name in stored}
    changes |= {_template_path(name): template for name, template in templates.items()}
    for name in copies.keys() & CONFIGS_WITH_A_TEMPLATE:
        fields = read_settings(folder / name)
        del fields["chat_template"]
        changes[name] = json.dumps(fields, indent=2) + "\n"
    return changes


def _template_path(name: str) -> str:
    return DEFAULT_FILE if name == DEFAULT else f"{NAMED_FOLDER}/{Path(name).name}.jinja"


def _templates_in_json(path: Path) -> dict[str, str]:
    """Read the `chat_template` field, which is one template or a list of named ones."""
    field = read_settings(path).get("chat_template") if path.exists() else None
    if isinstance(field, list):
        return {entry["name"]: entry["template"] for entry in field}
    return {DEFAULT: field} if isinstance(field, str) else field or {}


def _default_variable(name: str, value: Any) -> str:
    """Return a line of Jinja that sets a variable, unless the caller has passed it.

    The line renders as nothing, since Transformers drops the newline after a tag.
    """
    assignment = f"{{%- set {name} = {_literal(parse_boolean_string(value))} %}}"
    if name in SPECIAL_TOKENS:
        return f"{assignment}\n"
    return f"{{%- if {name} is not defined or {name} is none %}}{assignment}{{%- endif %}}\n"


def _default_system_message(text: str) -> str:
    """Return a line of Jinja that puts a system message before a chat that has none."""
    message = _literal({"role": "system", "content": text})
    return (
        "{%- if not (messages | selectattr('role', 'in', ['system', 'developer']) | list) %}"
        f"{{%- set messages = [{message}] + messages %}}"
        "{%- endif %}\n"
    )


def _literal(value: Any) -> str:
    """Return a value as a Jinja literal. Jinja writes JSON's types as Python does."""
    return repr(json.loads(json.dumps(value, default=str)))
