"""A teacher that the ranks hold themselves, in the policy's layout."""

from dataclasses import dataclass
from typing import Self

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.checkpoint.source import ModelSource
from megatron_rl.config import Config
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.layout import check_layout
from megatron_rl.orchestrator.teaching import TeacherFacts
from megatron_rl.runtime.errors import UserError


@dataclass(frozen=True)
class LocalTeacher:
    """Where the teacher's weights lie, and its shape. The `Learner` loads it."""

    source: ModelSource
    model: Architecture
    config: Config
    """The run's, without what is particular to the policy's design."""
    facts: TeacherFacts

    @classmethod
    def check(
        cls, source: ModelSource, config: Config, policy: ModelSource, world_size: int
    ) -> Self:
        """Refuses one with other tokens, or that the layout cannot split."""
        try:
            model = source.architecture()
            layout = config.parallel
            layout = layout if model.experts else layout.model_copy(update={"expert": 1})
            check_layout(layout, model, world_size)
            tokenizer = Tokenizer(source.hf_assets)
            _refuse_other_tokens(tokenizer, model, policy)
            end_ids = tokenizer.eos_ids if tokenizer.has_files else []
        except UserError as error:
            raise UserError(f"the teacher {config.distillation.teacher}: {error}") from error
        # The teacher may be of a family that Transformer Engine cannot run.
        kernels = "torch" if config.model.kernels == "torch" else "auto"
        plain = config.model.model_copy(update={"megatron": {}, "lora": None, "kernels": kernels})
        teachers_config = config.model_copy(update={"parallel": layout, "model": plain})
        facts = TeacherFacts(model.vocab, model.context, end_ids)
        return cls(source, model, teachers_config, facts)


def _refuse_other_tokens(tokenizer: Tokenizer, model: Architecture, policy: ModelSource) -> None:
    """Embeddings may be padded to other sizes, so those decide only if there is no tokenizer."""
    tokenizers = [tokenizer, Tokenizer(policy.hf_assets)]
    if not all(each.has_files for each in tokenizers):
        sizes = [model.vocab, Architecture.read(policy.hf_assets).vocab]
        if sizes[0] != sizes[1]:
            raise UserError(
                f"it must have the policy's tokens, and has a vocabulary of {sizes[0]:,} where "
                f"the policy has {sizes[1]:,}"
            )
        return
    theirs, ours = (each.vocabulary() for each in tokenizers)
    if differing := sorted({number for number, _ in theirs.items() ^ ours.items()}):
        first = differing[0]
        raise UserError(
            f"it must have the policy's tokens, and its tokenizer differs in {len(differing):,} "
            f"ids: {first} is {theirs.get(first)!r} there and {ours.get(first)!r} here"
        )
