"""A tool-use environment: the model may call a calculator before it answers.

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
    def reset(self, prompt: str, answer: int) -> list[dict[str, str]]:
        self.answer = str(answer)
        return [*WORKED_EXAMPLE, {"role": "user", "content": prompt}]

    def step(self, response: str) -> tuple[str | None, float, bool]:
        if call := CALL.search(response):
            left, sign, right = call.groups()
            return f"Result: {OPERATIONS[sign](int(left), int(right))}", 0.0, False
        return None, float(response.strip() == self.answer), True
