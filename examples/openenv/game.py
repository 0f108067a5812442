"""Play the game of `server.py` through OpenEnv's client, as TRL's `environment_factory` does."""

from openenv.core import GenericEnvClient


class Game:
    def __init__(self, url: str = "http://127.0.0.1:8001") -> None:
        self.client = GenericEnvClient(base_url=url).sync()

    def reset(self, seed: int | None = None, **columns: object) -> str:
        self.reward = 0.0
        self.done = False
        return self.client.reset(seed=seed).observation["text"] + " Find it with your tool."

    def guess(self, digit: int) -> str:
        """Guess the digit.

        Args:
            digit: Your guess, from 0 to 9.
        """
        if self.done:
            raise ValueError("The game is over.")
        result = self.client.step({"digit": digit})
        self.reward = result.reward
        self.done = result.done
        return result.observation["text"]

    def _close(self) -> None:
        self.client.close()


def game_reward(environments: list[Game], **columns: object) -> list[float]:
    return [game.reward for game in environments]
