"""Rank 0's part in distillation: checking the teacher, and asking a teacher server for logprobs."""

import itertools
from collections.abc import Iterable

import numpy as np

from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.batching.tree import in_tree_order
from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.config import Config
from megatron_rl.data.sample import Group
from megatron_rl.engine.teacher import TeacherLimits
from megatron_rl.inference.servers.teacher import TeacherServer
from megatron_rl.runtime.errors import warn_once
from megatron_rl.runtime.event_loop import run_concurrently


class Distillation:
    """Checks the distillation teacher, and gets its logprobs if it runs on a server.

    A teacher that the ranks hold computes its logprobs there. Without a teacher, this does nothing.

    Student and teacher may end a response with different tokens, as a base model and its instruct
    version do. The teacher would then rate every stop of the student's as a mistake. So the end
    tokens of both count as one token: each of them ends a response, and its probability, for the
    student and for the teacher, is the sum over all of them.
    """

    def __init__(self, config: Config) -> None:
        url = config.distillation.teacher_url
        self._server = TeacherServer(url, config.server) if url else None
        self._vocab: int | None = None
        self.end_ids: list[int] = []
        """These are the student's end tokens together with the teacher's."""

    async def check_teacher(
        self, tokenizer: Tokenizer, teacher: TeacherLimits | None
    ) -> int | None:
        """Make `tokenizer` stop at the teacher's end tokens too. Return the teacher's context.

        `teacher` describes a teacher that the ranks hold. A server is asked instead.
        """
        if self._server is not None:
            context = await self._server.check(tokenizer)
            vocab = max(tokenizer.vocabulary()) + 1
            teacher = TeacherLimits(vocab, context, await self._server.end_ids())
        if teacher is None:
            return None
        self._vocab = teacher.vocab
        if tokenizer.has_files:
            tokenizer.add_eos_ids(teacher.end_ids)
            self.end_ids = [token for token in tokenizer.eos_ids if token < teacher.vocab]
        return teacher.context

    def mask_unreadable(self, groups: Iterable[Group]) -> None:
        """Mask the samples that contain a token id which the teacher's embedding does not have.

        A policy occasionally samples one of the ids that only pad its own embedding.
        """
        if (vocab := self._vocab) is None:
            return
        for sample in itertools.chain(*groups):
            if max(sample.prompt_ids.max(), sample.response_ids.max(initial=0)) >= vocab:
                sample.remove_sample = True
                warn_once(
                    f"samples with an id beyond the teacher's {vocab:,} are masked", sample.origin
                )

    async def add_logprobs(self, sequences: Iterable[TrainingSequence]) -> None:
        """Give each sequence its `teacher_logprobs`, if the teacher is a server.

        A sequence that is a prefix of another, such as an earlier turn, shares that request.
        """
        if (server := self._server) is None:
            return
        chains: list[list[TrainingSequence]] = []
        previous = b""
        for sequence in in_tree_order(sequences):
            tokens = sequence.token_bytes
            if not chains or not tokens.startswith(previous):
                chains.append([])
            chains[-1].append(sequence)
            previous = tokens

        async def score(chain: list[TrainingSequence]) -> None:
            positions = np.unique(np.concatenate([link.trainable_positions for link in chain]))
            logprobs = await server.logprobs(chain[-1].tokens, positions, self.end_ids)
            for sequence in chain:
                places = positions.searchsorted(sequence.trainable_positions)
                sequence.per_target["teacher_logprobs"] = logprobs[places]

        await run_concurrently(map(score, chains))

    async def close(self) -> None:
        """Disconnect from the teacher's server, if there is one."""
        if self._server is not None:
            await self._server.close()
