"""The errors with which the endpoint refuses a request. Each protocol gives them its own shape."""


class RequestError(Exception):
    """An error that is sent to the agent's client.

    Args:
        message: The explanation for a person.
        param: The name of the request's field that is at fault, if any.
        code: The error code, by which OpenAI's clients recognize errors such as a full context.
        status: The HTTP status.
    """

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status


class ContextIsFull(RequestError):
    """The error for a prompt that leaves no room in the context for the response.

    Args:
        length: The prompt's number of tokens, as text such as "2100" or "over 8000".
        context: The most tokens that a prompt and its response may have together.
        reserved: The number of tokens that are kept for the response.

    Attributes:
        room: The most tokens that the prompt may have.
    """

    def __init__(self, length: str, context: int, reserved: int) -> None:
        # Agent frameworks detect a full context by the error's code, by that code in its text, or
        # by OpenAI's opening words, so this error has all three.
        super().__init__(
            f"This model's maximum context length is {context} tokens. The messages have {length}, "
            f"and {reserved} are kept for the completion (context_length_exceeded).",
            "messages",
            "context_length_exceeded",
        )
        self.length = length
        self.room = context - reserved
