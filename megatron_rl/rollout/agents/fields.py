"""Read the fields of a request's JSON body, in any of the endpoint's protocols.

Each field of a request is either honoured, ignored because it cannot matter or the run decides it,
or refused by name.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from megatron_rl.rollout.agents.errors import RequestError

Json = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)

# Every protocol accepts and ignores these fields. The run's own settings decide the first four,
# and the others have no effect on what a model samples.
IGNORED_FIELDS = {
    *("temperature", "top_p", "top_k", "seed"),
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("cache_salt", "priority", "request_id"),
}


def read_fields(body: bytes) -> Json:
    """Return the fields of a JSON object without those that are null, or raise `RequestError`."""
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise RequestError("the body must be a JSON object")
    return {name: value for name, value in given.items() if value is not None}


def validate_fields(
    model: type[Model], fields: Json, ignored: Collection[str], neutral: Mapping[str, Any]
) -> Model:
    """Validate a request's fields against the model of those that are honoured.

    Args:
        model: The fields that are honoured.
        fields: The fields of the request.
        ignored: The fields that are accepted with any value, and have no effect.
        neutral: The fields that are accepted only with the value given here.

    Raises:
        RequestError: A field is malformed or is not supported. The error names it.
    """
    cache_options = fields.get("prompt_cache_options")
    if isinstance(cache_options, dict) and cache_options.get("prewarm"):
        reason = "`prompt_cache_options.prewarm` is not supported, since every call is trained on"
        raise RequestError(reason, "prompt_cache_options", "unsupported_value")
    for name in sorted(fields.keys() - model.model_fields.keys() - set(ignored)):
        if fields[name] != neutral.get(name):
            raise unsupported(name, fields[name])
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
    name = str(problem["loc"][0])
    path = ".".join(map(str, problem["loc"]))
    if problem["type"] == "union_tag_invalid":
        types = problem["ctx"]
        reason = f"the type `{types['tag']:.60}` is not supported, only {types['expected_tags']}"
        raise RequestError(f"`{path}`: {reason}", name, "unsupported_value")
    if problem["type"] == "literal_error":
        reason = f"{problem['input']!r:.60} is not supported, only {problem['ctx']['expected']}"
        raise RequestError(f"`{path}`: {reason}", name, "unsupported_value")
    raise RequestError(f"`{path}`: {problem['msg']}", name, "invalid_value")


def unsupported(name: str, value: Any) -> RequestError:
    """Build the error for a field, or a value of it, that the endpoint does not support."""
    return RequestError(
        f"`{name}` ({value!r:.60}) is not supported. Calls are trained on, so they are sampled "
        "from the model's own distribution, with the run's temperature: leave it out",
        name,
        "unsupported_parameter",
    )
