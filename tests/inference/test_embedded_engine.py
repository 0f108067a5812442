from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from megatron_rl import Sample, UserError
from megatron_rl.commands.verify.reference import load_reference, score
from megatron_rl.inference.embedded import engine as embedded
from megatron_rl.inference.engine import Request, Sampling
from megatron_rl.model.architecture import Architecture

CPU = torch.device("cpu")
PROMPTS = [np.array([9, 8, 7, 2, 5, 11, 12, 13]), np.array([9]), np.array([9, 8, 40])]
SAMPLING = Sampling(max_new_tokens=12, temperature=0.7, stop_ids=range(10), seed=0)


def requests(prompts, responses):
    return [Request(ids, group) for group, ids in enumerate(prompts) for _ in range(responses)]


def start(folder):
    engine = embedded.EmbeddedEngine(Architecture.read(folder), torch.float32, CPU)
    engine.receive_weights(iter(load_file(folder / "model.safetensors").items()))
    return engine


@pytest.mark.parametrize("design", ["llama", "mistral", "qwen2", "qwen3_moe", "mixtral"])
@pytest.mark.parametrize(
    "prompts", [PROMPTS, [np.append(PROMPTS[0], each) for each in PROMPTS]], ids=["apart", "alike"]
)
def test_its_logprobs_are_the_models_own(design, prompts, tiny_model):
    completions = start(tiny_model(design)).generate(requests(prompts, 5), SAMPLING)
    groups = [completions[first : first + 5] for first in (0, 5, 10)]
    reference = load_reference(tiny_model(design))
    for prompt, group in zip(prompts, groups, strict=True):
        assert len({tuple(each.ids) for each in group}) > 1
        for completion in group:
            expected, _ = score(reference, Sample(prompt, completion.ids), SAMPLING.temperature)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=2e-5)
            assert min(completion.ids[:-1], default=10) >= 10
            assert completion.ids[-1] < 10 or len(completion.ids) == 12
    assert len({len(each.ids) for group in groups for each in group}) > 2


def test_each_prompt_and_their_common_start_are_prefilled_once(tiny_model):
    engine, fed = start(tiny_model()), []
    engine._model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: fed.append(ids[0].numel())
    )
    engine.generate(
        requests([PROMPTS[0], np.append(PROMPTS[0][:-1], 50)], 5),
        replace(SAMPLING, stop_ids=[], max_new_tokens=3),
    )
    assert sum(fed) == 7 + 2 + 2 * 10


def test_greedy_decoding_is_transformers(tiny_model):
    greedy = replace(SAMPLING, temperature=0.0, stop_ids=[2, 3])
    reference = load_reference(tiny_model())
    for prompt, completion in zip(
        PROMPTS, start(tiny_model()).generate(requests(PROMPTS, 1), greedy), strict=True
    ):
        ids = torch.tensor(prompt)[None]
        expected = reference.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False
        )
        assert completion.ids == expected[0, len(prompt) :].tolist()


def test_the_temperature_is_in_the_logprob():
    tokens, logprobs = embedded._sample(
        torch.tensor([[2.0, 0.0]]), 0.5, torch.Generator().manual_seed(0)
    )
    assert (tokens.item(), logprobs.item()) == (0, pytest.approx(-0.01815, abs=1e-5))


def test_sampling_follows_the_whole_distribution():
    probabilities = torch.tensor([0.5, 0.25, 0.0, 0.15, 0.1])
    tokens, _ = embedded._sample(
        probabilities.log().expand(40_000, 5), 1.0, torch.Generator().manual_seed(0)
    )
    assert (tokens.bincount() / 40_000).tolist() == pytest.approx(probabilities.tolist(), abs=0.01)
    assert 2 not in tokens


def test_a_model_that_cannot_fit_is_refused(tiny_model):
    huge = replace(Architecture.read(tiny_model()), vocab=10**12)
    with pytest.raises(UserError, match="holds the whole model"):
        embedded.EmbeddedEngine(huge, torch.float32, CPU)
