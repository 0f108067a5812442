"""The loader's part in distillation: what a teacher can read, and a teacher server's logprobs."""

import itertools
from collections.abc import Iterable

from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.batching.tree import in_tree_order
from megatron_rl.config import Config
from megatron_rl.data.sample import Group
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.inference.servers.teacher import TeacherServer
from megatron_rl.runtime.errors import warn_once
from megatron_rl.runtime.event_loop import together


class Teaching:
    """With no teacher, it does nothing. One that the ranks hold is scored there."""

    def __init__(self, config: Config) -> None:
        url = config.distillation.teacher_url
        self._server = TeacherServer(url, config.server) if url else None
        self._vocab: int | None = None

    async def meet(self, tokenizer: Tokenizer, local: tuple[int, int] | None) -> int | None:
        """Returns the teacher's context. `local` is a local one's vocabulary and context."""
        context = None
        if self._server is not None:
            context = await self._server.check(tokenizer)
            self._vocab = max(tokenizer.vocabulary()) + 1
        elif local is not None:
            self._vocab, context = local
        return context

    def mask_unreadable(self, groups: Iterable[Group]) -> None:
        """Now and then a policy draws one of the rows that pad its embedding, which is no token."""
        if (vocab := self._vocab) is None:
            return
        for sample in itertools.chain(*groups):
            if max(sample.prompt_ids.max(), sample.response_ids.max(initial=0)) >= vocab:
                sample.remove_sample = True
                warn_once(
                    f"samples with an id beyond the teacher's {vocab:,} are masked", sample.origin
                )

    async def add_logprobs(self, sequences: Iterable[TrainingSequence]) -> None:
        """A sequence that another one continues, as a turn's successor does, needs no request."""
        if (server := self._server) is None:
            return
        chains: list[list[TrainingSequence]] = []
        before = b""
        for sequence in in_tree_order(sequences):
            tokens = sequence.token_bytes
            if not chains or not tokens.startswith(before):
                chains.append([])
            chains[-1].append(sequence)
            before = tokens

        async def score(chain: list[TrainingSequence]) -> None:
            start = min(int(each.trainable_positions[0]) for each in chain)
            logprobs = await server.logprobs(chain[-1].tokens, start)
            for each in chain:
                each.per_target["teacher_logprobs"] = logprobs[each.trainable_positions - start]

        await together(map(score, chains))

    async def close(self) -> None:
        if self._server is not None:
            await self._server.close()
