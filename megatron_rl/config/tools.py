"""The config entries for TRL's `tools` and `environment_factory`."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Discriminator, Tag

from megatron_rl.config.hooks import Hook
from megatron_rl.runtime.hook_imports import GivenFunction, HookSpec


def _as_list(tools: Any) -> Any:
    if tools is None:
        return []
    return [tools] if isinstance(tools, str) or callable(tools) else tools


def _refuse_options(tools: list[Hook]) -> list[Hook]:
    for tool in tools:
        if tool.options:
            raise ValueError(f"`{tool.name}` cannot have options: the model gives its arguments")
    return tools


def _form_of_factory(value: Any) -> str:
    """Tell `{name: factory, ...}` from `{factory: {option: value}}`, which is a single factory."""
    if not isinstance(value, Mapping):
        return "one"
    if len(value) != 1:
        return "by name"
    ((key, options),) = value.items()
    is_factory = callable(key) or ":" in str(key)
    return "one" if is_factory and isinstance(options, Mapping | None) else "by name"


def _refuse_no_factory(factories: dict[str, Hook]) -> dict[str, Hook]:
    if not factories:
        raise ValueError("names no environment: write null for none")
    return factories


Tools = Annotated[list[Hook], BeforeValidator(_as_list), AfterValidator(_refuse_options)]
Factories = Annotated[
    Annotated[Hook, Tag("one")]
    | Annotated[dict[str, Hook], AfterValidator(_refuse_no_factory), Tag("by name")],
    Discriminator(_form_of_factory),
]


@dataclass(frozen=True)
class Toolkit:
    """One task's tools and environment factories, which are imported into the same processes."""

    tools: list[Hook]
    """These functions are tools in every episode."""
    factories: dict[str | None, Hook]
    """This maps each environment's name to its factory. A lone factory has the name None."""

    @property
    def hooks(self) -> list[Hook]:
        """Return the factories and then the tools."""
        return [*self.factories.values(), *self.tools]

    @property
    def name(self) -> str:
        """Return the names of the factories and the tools, for messages."""
        return ", ".join(hook.name for hook in self.hooks)

    def fingerprint(self) -> bytes:
        """Return bytes that are equal only for toolkits with the same code and options."""
        parts = [repr(list(self.factories)).encode(), *(hook.fingerprint() for hook in self.hooks)]
        return hashlib.sha256(b"".join(parts)).digest()

    def specs(self) -> tuple[list[HookSpec], dict[str | None, HookSpec]]:
        """Return what a worker process needs to import the tools and the factories."""
        factories = {name: hook.spec("environment") for name, hook in self.factories.items()}
        return [tool.spec("tool") for tool in self.tools], factories

    def pickled_together(self) -> "Toolkit":
        """Return a toolkit whose functions from a script still share its globals in a worker."""
        given = GivenFunction.together([hook.given for hook in self.hooks if hook.given])
        remaining = iter(given)

        def replaced(hook: Hook) -> Hook:
            return hook.model_copy(update={"given": next(remaining)}) if hook.given else hook

        factories = {name: replaced(hook) for name, hook in self.factories.items()}
        return Toolkit(list(map(replaced, self.tools)), factories)
