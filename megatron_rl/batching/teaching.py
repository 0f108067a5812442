"""A step's samples on their way to a teacher, and a teacher server's logprobs for them."""

import itertools
from collections.abc import Iterable

from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.data.sample import Group
from megatron_rl.inference.servers.teacher import TeacherServer
from megatron_rl.runtime.errors import warn_once
from megatron_rl.runtime.event_loop import together


def mask_what_the_teacher_cannot_read(groups: Iterable[Group], vocab: int) -> None:
    """Now and then a policy draws one of the rows that pad its embedding, which is no token."""
    for sample in itertools.chain(*groups):
        if max(sample.prompt_ids.max(), sample.response_ids.max(initial=0)) >= vocab:
            sample.remove_sample = True
            warn_once(
                f"samples with an id beyond the teacher's {vocab:,} are masked", sample.origin
            )


async def add_teacher_logprobs(
    teacher: TeacherServer, sequences: Iterable[TrainingSequence]
) -> None:
    """A sequence that another one continues, as a turn's successor does, needs no request."""
    chains: list[list[TrainingSequence]] = []
    before = b""
    for sequence in sorted(sequences, key=lambda each: each.tokens.tobytes()):
        tokens = sequence.tokens.tobytes()
        if not chains or not tokens.startswith(before):
            chains.append([])
        chains[-1].append(sequence)
        before = tokens

    async def score(chain: list[TrainingSequence]) -> None:
        start = min(int(each.trainable_positions[0]) for each in chain)
        logprobs = await teacher.logprobs(chain[-1].tokens, start)
        for each in chain:
            each.per_target["teacher_logprobs"] = logprobs[each.trainable_positions - start]

    await together(map(score, chains))
