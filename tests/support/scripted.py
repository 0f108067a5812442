"""Sampling one group, around an engine that says what it is told to."""

import asyncio
import contextlib
import math
import traceback
from types import SimpleNamespace

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.data.sample import trajectories
from megatron_rl.inference.engine import Completion
from megatron_rl.rollout.sampler import Sampler
from megatron_rl.runtime.errors import forget_warnings
from tests.support.models import EOS, OTHER_EOS
from tests.support.rollouts import write
from tests.support.runs import sampling_config

A, B, X = (5 + ord(letter) - 32 for letter in "abx")
CHAT = [{"role": "user", "content": "q"}]
STATE = SimpleNamespace(global_step=7)


class Scripted:
    """A group's episodes get these responses in turn, each the same one on all its turns."""

    context = None

    def __init__(self, responses=([X, EOS], [X, OTHER_EOS], [X, X], [EOS])):
        self.responses, self.seeds = responses, []

    async def generate(self, request, affinity):
        self.seeds.append(request.seed)
        ids = self.responses[_episode_number()]
        return Completion(ids, [-1.0] * len(ids))


def _episode_number():
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return next(f.f_locals["self"].number for f in frames if f.f_code.co_name == "_generate")


def sampling(model, folder, code):
    """A function that samples one group of four. `own:` in a hook's name stands for `code`."""
    (folder / "own.py").write_text(code)

    def hooks(named):
        return [{name.replace("own:", f"{folder}/own.py:"): named[name]} for name in named]

    def sample(
        rewards, prompt="q", engine=Scripted, environment=None, context=100, rows=None, **rollout
    ):
        forget_warnings()
        rows = rows or [{"prompt": prompt, "answer": " x"}, {"prompt": prompt, "level": 2}]
        rollout |= {"max_new_tokens": 3, "environment": environment and hooks(environment)[0]}
        config = sampling_config(
            model,
            write(folder / "p.jsonl", rows),
            folder,
            rewards=hooks(rewards),
            rollout=rollout,
            data={"shuffle": False},
        )
        with contextlib.closing(Sampler(config, Tokenizer(model), context)) as sampler:
            sampler.use(engine())
            prompts, _ = sampler.take(0, 1)
            return asyncio.run(sampler.sample(prompts, STATE)).groups[0]

    return sample


def rewards_of(group):
    return [
        None if math.isnan(reward) else reward
        for reward in (each.reward for each in trajectories(group))
    ]
