"""An OpenEnv environment in which the player guesses a digit. Run it as `python server.py PORT`."""

import random
import sys

import uvicorn
from openenv.core import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    digit: int


class Hint(Observation):
    text: str


class DigitGame(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, **options: object) -> Hint:
        self.secret = random.Random(seed).randrange(10)
        self.guesses = 0
        return Hint(text="I am thinking of a digit from 0 to 9.")

    def step(self, action: Guess, **options: object) -> Hint:
        self.guesses += 1
        if action.digit == self.secret:
            return Hint(text="Correct.", reward=1 / self.guesses, done=True)
        return Hint(text="Higher." if action.digit < self.secret else "Lower.", reward=0.0)

    @property
    def state(self) -> State:
        return State(step_count=self.guesses)


if __name__ == "__main__":
    # Each episode of a step has a session of its own.
    app = create_fastapi_app(DigitGame, Guess, Hint, max_concurrent_envs=64)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
