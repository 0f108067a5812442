"""Grade one episode: fill in the rubric, ask the judge's server, and read the verdict."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from megatron_rl.config.model_rewards import JudgeOptions
from megatron_rl.data.answers import classify_answer
from megatron_rl.data.messages import Messages
from megatron_rl.rollout.grading.reasoning import without_leading_reasoning
from megatron_rl.rollout.judging.quoting import escape, quote_messages
from megatron_rl.rollout.judging.rubric import Rubric
from megatron_rl.rollout.judging.server import JudgeServer
from megatron_rl.rollout.judging.verdicts import Question, UnreadableVerdict
from megatron_rl.rollout.reward_host import TRANSCRIPTS
from megatron_rl.sources.prompt_rows import GOLD_COLUMNS

# A message about an unreadable verdict quotes this much of the reply's end.
_QUOTED_CHARACTERS = 200


class Verdict(NamedTuple):
    """The result of judging one episode."""

    reward: float | None
    """The reward is from 0 to 1. It is None if the reply is unreadable or the row has no answer."""
    reply: str | None = None
    """This is what the judge wrote, or None if it was not asked."""
    problem: str | None = None
    """This says why the reply cannot be read, if it cannot."""


class Judge:
    """A rubric, together with the model that grades by it.

    Args:
        options: The judge's options.
        server: The server at `options.url`.

    Raises:
        UserError: The rubric cannot be read.
    """

    def __init__(self, options: JudgeOptions, server: JudgeServer) -> None:
        self.options = options
        self.server = server
        self.rubric = Rubric(options.prompt)
        self._names = self.rubric.names
        self.gold_columns = [name for name in GOLD_COLUMNS if name in self._names]
        """The rubric shows these columns of correct answers. A row that lacks one is not judged."""

    async def grade(
        self, episode: Mapping[str, Any], starts_in_reasoning: bool = False, is_parsed: bool = False
    ) -> Verdict:
        """Return the verdict on one episode.

        Args:
            episode: The episode's entry in each list argument of a reward function.
            starts_in_reasoning: Whether the prompt opened the reasoning of the last response.
            is_parsed: Whether the reasoning has already been moved out of the transcript's texts.

        Raises:
            CallFailed: The server gave no reply.
            UserError: The server refused the API key.
        """
        if any(classify_answer(episode[column]) == "empty" for column in self.gold_columns):
            return Verdict(None)
        response = _last_response(episode["completions"], starts_in_reasoning)
        if response is None:  # It ended inside its reasoning, so there is no answer to grade.
            return Verdict(0.0)
        transcript = episode[TRANSCRIPTS]
        if not is_parsed:
            transcript = _without_reasoning(transcript, starts_in_reasoning)
        quoted = {name: _quote(name, episode, response, transcript) for name in self._names}
        question = Question.about(self.rubric.fill(quoted), self.options.scale)
        reply = await self.server.ask(self.options, question.text)
        try:
            if reply.is_truncated:
                raise UnreadableVerdict("it was cut off, as by the server's limit on tokens")
            return Verdict(question.reward_from(reply.text), reply.text)
        except UnreadableVerdict as error:
            end = reply.text[-_QUOTED_CHARACTERS:]
            problem = f"the judge's reply cannot be read, since {error}. It ends with {end!r}"
            return Verdict(None, reply.text, problem)


def _quote(name: str, episode: Mapping[str, Any], response: str, transcript: Messages) -> str:
    """Return the escaped text for one placeholder."""
    if name == "response":
        return escape(response)
    if name == "transcript":
        return quote_messages(transcript)
    if name == "prompt":
        prompt = episode["prompts"]
        return escape(prompt) if isinstance(prompt, str) else quote_messages(prompt)
    return "" if episode[name] is None else escape(episode[name])


def _last_response(completion: str | Messages, starts_in_reasoning: bool) -> str | None:
    """Return the model's last message after its reasoning, or None if that never ends."""
    if isinstance(completion, str):
        return without_leading_reasoning(completion, starts_in_reasoning)
    last = [message for message in completion if message["role"] == "assistant"][-1]
    return _answer_in(last, starts_in_reasoning)


def _without_reasoning(transcript: Messages, starts_in_reasoning: bool) -> Messages:
    """Remove the reasoning from the model's messages. One in which it does not end stays whole."""
    messages = []
    for message in transcript:
        is_raw_reply = message["role"] == "assistant" and isinstance(message.get("content"), str)
        answer = _answer_in(message, starts_in_reasoning) if is_raw_reply else None
        messages.append(message if answer is None else message | {"content": answer})
    return messages


def _answer_in(message: dict[str, Any], starts_in_reasoning: bool) -> str | None:
    content = message.get("content") or ""
    if "reasoning_content" in message:  # A parser has already taken the reasoning out.
        return content
    return without_leading_reasoning(content, starts_in_reasoning)
