"""The options of the two built-in rewards that ask a model: `judge` and `reward_model`."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, field_validator

from megatron_rl.config.section import Seconds, Section
from megatron_rl.runtime.errors import UserError

# The judge sets these fields of a request itself, or could not read the reply that they ask for.
_RESERVED_REQUEST_FIELDS = ("model", "messages", "stream", "n")


class RewardOptions(Section):
    """The base class for the options of a built-in reward."""

    reward: ClassVar[str]
    """This is the name by which a config asks for the reward."""

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Check the options, or raise a `UserError`. It quotes no value, since one may be a key."""
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            problem = error.errors()[-1]  # A misspelled name comes after the missing one.
        name = problem["loc"][0]
        if problem["type"] == "extra_forbidden":
            choices = ", ".join(cls.model_fields)
            raise UserError(f"`{cls.reward}` has no option `{name}`. Its options are {choices}")
        if name not in options:
            raise UserError(f"`{cls.reward}` needs the option `{name}`")
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise UserError(f"the option `{name}` of `{cls.reward}`: {reason}")


class JudgeOptions(RewardOptions):
    """The options of the reward `judge`, which `docs/judges.md` describes."""

    reward = "judge"

    url: str
    """This is the server's base URL, as an OpenAI client takes it."""
    model: str
    """This is the name under which the server knows the judge's model."""
    prompt: str
    """This is the path of the text file that holds the rubric."""
    scale: tuple[float, float] = (0, 1)
    """These are the worst and the best score, which become the rewards 0 and 1."""
    api_key_env: str | None = "JUDGE_API_KEY"
    """This environment variable holds the API key. With None, no key is sent."""
    request: dict[str, Any] = Field(default_factory=dict)
    """These fields are added to each request. A field whose value is None is left out."""
    concurrency: PositiveInt = 256
    """The whole run has at most this many requests open at the URL."""
    retries: NonNegativeInt = 5
    """A request that fails for a transient reason is repeated this many times."""
    timeout: Seconds = 300
    """One attempt may take this many seconds. Waiting for its turn does not count."""

    @property
    def names_key(self) -> bool:
        """Return whether the config itself says which key to send, or that none is sent."""
        return "api_key_env" in self.model_fields_set

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        # No message quotes the URL, since it may hold a key.
        parts = urlsplit(url.strip())
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError(
                "must have no user name, password, query or fragment, since the URL is saved with "
                "the config. Put the API key in the environment variable JUDGE_API_KEY"
            )
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be a base URL such as http://localhost:8000/v1")
        return parts.geturl().rstrip("/").removesuffix("/chat/completions")

    @field_validator("api_key_env")
    @classmethod
    def _check_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError(
                "must be the name of an environment variable in capitals, such as "
                "OPENAI_API_KEY, and not the key itself"
            )
        return name

    @field_validator("scale")
    @classmethod
    def _check_scale(cls, scale: tuple[float, float]) -> tuple[float, float]:
        if scale[0] >= scale[1]:
            raise ValueError("must be the lowest score and then the highest, such as [1, 5]")
        return scale

    @field_validator("request")
    @classmethod
    def _check_request(cls, request: dict[str, Any]) -> dict[str, Any]:
        for name in _RESERVED_REQUEST_FIELDS:
            if name in request:
                raise ValueError(f"cannot set `{name}`")
        return request


class RewardModelOptions(RewardOptions):
    """The options of the reward `reward_model`, which `docs/judges.md` describes."""

    reward = "reward_model"

    path: str
    """This is the classifier's folder, or its name on the Hugging Face Hub."""
    device: str = "cpu"
    """The model is loaded onto this torch device."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The model computes in this type. With "auto" it is the type in which the model was saved."""
    label: str | None = None
    """The label names the classifier's output whose logit is the reward. It may be None if the
    classifier has only one output."""
    max_length: PositiveInt | None = None
    """A text may have this many tokens. With None, the model and its tokenizer set the limit."""
    add_special_tokens: bool | None = None
    """This says whether the tokenizer adds its special tokens to a text that is not a chat. With
    None, only a tokenizer that has a CLS token does."""


class BuiltInReward:
    """A built-in reward that a script has given its options. A config takes it as its entry.

    Args:
        kind: The class that checks the options.
        options: The options that the script gave.
    """

    def __init__(self, kind: type[RewardOptions], options: Mapping[str, Any]) -> None:
        self.__name__ = kind.reward  # TRL names a reward's metrics by this.
        self.options = kind.parse(options).model_dump(exclude_unset=True)


OPTIONS_BY_REWARD: dict[str, type[RewardOptions]] = {
    options.reward: options for options in (JudgeOptions, RewardModelOptions)
}
