"""A tool-use environment: the model may call a calculator before it answers.

Train on it with:

    megatron-rl train configs/calculator.yaml
"""

import operator
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
CALL = re.compile(r"calc\(\s*(-?\d{1,9})\s*([-+*])\s*(-?\d{1,9})\s*\)")
WORKED_EXAMPLE = [
    {"role": "system", "content": "Call calc(...) first. Then answer with its result."},
    {"role": "user", "content": "What is 23 * 41?"},
    {"role": "assistant", "content": "calc(23 * 41)"},
    {"role": "user", "content": "Result: 943"},
    {"role": "assistant", "content": "943"},
]


class Calculator:
    """An environment that runs the model's `calc(a * b)` calls, and rewards an exact answer."""

    def reset(self, prompt: str, answer: int) -> list[dict[str, str]]:
        """Start an episode, and return its first messages: a worked example, then the question.

        Args:
            prompt: The question, from the column `prompt` of a row of the data.
            answer: The right answer, from the column `answer` of the same row.
        """
        self.answer = str(answer)
        return [*WORKED_EXAMPLE, {"role": "user", "content": prompt}]

    def step(self, response: str) -> tuple[str | None, float, bool]:
        """Run the calculator call in the model's response, or else grade it as the final answer.

        Returns:
            The next message to the model (None at the end), this turn's reward, and whether the
            episode is over.
        """
        if call := CALL.search(response):
            left, symbol, right = call.groups()
            return f"Result: {OPERATIONS[symbol](int(left), int(right))}", 0.0, False
        return None, float(response.strip() == self.answer), True
