from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

import megatron_rl
from megatron_rl import Sample, UserError
from megatron_rl.engine.verification.reference import load_reference, score
from megatron_rl.inference.embedded import decoder as decoding
from megatron_rl.inference.embedded import sampling
from megatron_rl.inference.embedded.blocks import Piece, blocks_of
from megatron_rl.inference.embedded.replicas import check_room
from megatron_rl.inference.engine import Request
from megatron_rl.model.architecture import Architecture
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.runs import (
    assert_responses_end_in_place,
    sampling_config,
    saved_rows,
    weights_in,
)

CPU = torch.device("cpu")
PROMPTS = [np.array([9, 8, 7, 2, 5, 11, 12, 13]), np.array([9]), np.array([9, 8, 40])]
TEMPERATURE = 0.7


def requests(prompts, responses, **changes):
    first = Request(prompts[0], 12, TEMPERATURE, range(10), 0)
    repeated = (ids for ids in prompts for _ in range(responses))
    return [replace(first, ids=ids, seed=seed, **changes) for seed, ids in enumerate(repeated)]


def start(folder, cache_tokens=10_000):
    model = Architecture.read(folder)
    token_bytes = sum(
        4 * a.kv_heads * (a.head_dim + a.value_dim) for a in model.attentions.values()
    )
    decoder = decoding.Decoder(model, torch.float32, CPU, cache_tokens * token_bytes)
    decoder.load(weights_in(folder).items())
    return decoder


def generate(decoder, wanted, at_a_time=None):
    """`at_a_time` requests arrive at each call, while earlier ones run."""
    waiting, finished = list(enumerate(wanted)), {}
    while len(finished) < len(wanted):
        count = at_a_time or len(wanted)
        new, waiting = waiting[:count], waiting[count:]
        finished |= decoder.advance(new)
    return [finished[number] for number in range(len(wanted))]


def count_tokens(decoder):
    fed = []
    decoder.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: fed.append(ids[0].numel())
    )
    return fed


@pytest.mark.parametrize("design", models.DESIGNS)
@pytest.mark.parametrize(
    "prompts", [PROMPTS, [np.append(PROMPTS[0], each) for each in PROMPTS]], ids=["apart", "alike"]
)
def test_its_logprobs_are_the_models_own(design, prompts, tiny_model):
    completions = generate(start(tiny_model(design)), requests(prompts, 5), at_a_time=4)
    groups = [completions[first : first + 5] for first in (0, 5, 10)]
    reference = load_reference(tiny_model(design))
    for prompt, group in zip(prompts, groups, strict=True):
        assert len({tuple(each.ids) for each in group}) > 1
        for completion in group:
            expected, _ = score(reference, Sample(prompt, completion.ids), TEMPERATURE)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=2e-5)
            assert min(completion.ids[:-1], default=10) >= 10
            assert completion.ids[-1] < 10 or len(completion.ids) == 12
    assert len({len(each.ids) for group in groups for each in group}) > 2


@pytest.mark.parametrize(
    ("at_a_time", "cache_tokens", "tokens_a_pass"),
    [(1, 10_000, 1024), (None, 45, 1024), (2, 5, 1024), (None, 10_000, 3), (3, 60, 5)],
)
@pytest.mark.parametrize("design", ["qwen2", "qwen3_5"])
def test_neither_arrival_nor_room_changes_what_is_sampled(
    design, at_a_time, cache_tokens, tokens_a_pass, tiny_model, monkeypatch
):
    wanted = requests([*PROMPTS, *(np.append(PROMPTS[0], each) for each in PROMPTS)], 3)
    expected = generate(start(tiny_model(design)), wanted)
    monkeypatch.setattr(decoding, "MAX_TOKENS_A_PASS", tokens_a_pass)
    decoder = start(tiny_model(design), cache_tokens)
    for actual, other in zip(generate(decoder, wanted, at_a_time), expected, strict=True):
        assert actual.ids == other.ids
        assert actual.logprobs == pytest.approx(other.logprobs, abs=2e-5)
    longest = max(len(request.ids) for request in wanted) + 11
    assert len(decoder._cache.layers[1][0]) <= max(cache_tokens, longest)


@pytest.mark.parametrize(("response", "keys"), [(2, [24]), (8, [32, 32]), (9, [25] * 4)])
def test_siblings_read_their_prompt_once_unless_that_doubles_the_work(response, keys):
    own = 100 + np.arange(4 * response).reshape(4, -1)
    blocks = blocks_of([Piece(np.append(np.arange(16), slots), 1) for slots in own])
    assert [len(block.slots) for block in blocks] == keys


def test_a_short_request_passes_a_long_one(tiny_model):
    decoder = start(tiny_model())
    long, short = requests(PROMPTS[:2], 1, stop_ids=[], max_new_tokens=100)
    assert decoder.advance([(0, long)]) == []
    ((number, _),) = decoder.advance([(1, replace(short, max_new_tokens=2))])
    assert number == 1


@pytest.mark.parametrize("design", ["llama", "qwen3_5"])
def test_a_prefix_is_computed_once_within_a_group_and_across_turns(design, tiny_model):
    decoder = start(tiny_model(design))
    fed, prompts = count_tokens(decoder), [PROMPTS[0], np.append(PROMPTS[0][:-1], 50)]
    first, *_ = generate(decoder, requests(prompts, 5, stop_ids=[], max_new_tokens=3))
    # Each request computes its prompt's last token and two of its response.
    assert sum(fed) == 7 + 10 * 3
    fed.clear()
    later = np.append(prompts[0], [*first.ids, 60, 61])
    (turn,) = generate(decoder, requests([later], 1, max_new_tokens=1))
    assert sum(fed) == 1 + 2
    expected, _ = score(load_reference(tiny_model(design)), Sample(later, turn.ids), TEMPERATURE)
    assert turn.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


def test_greedy_decoding_is_transformers(tiny_model):
    greedy = requests(PROMPTS, 1, temperature=0.0, stop_ids=[2, 3])
    reference = load_reference(tiny_model())
    for prompt, completion in zip(PROMPTS, generate(start(tiny_model()), greedy), strict=True):
        ids = torch.tensor(prompt)[None]
        expected = reference.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False
        )
        assert completion.ids == expected[0, len(prompt) :].tolist()


def drawn(logits, uniforms, temperature=1.0, **limits):
    request = Request(PROMPTS[0], 1, temperature, (), 0, **limits)
    return sampling.sample(logits.expand(len(uniforms), -1), [request] * len(uniforms), uniforms)


def test_the_temperature_is_in_the_logprob():
    found = [drawn(torch.tensor([2.0, 0.0]), [0.98], each)[0] for each in (0.5, 0)]
    assert [each.token for each in found] == [0, 0]
    assert [each.logprob for each in found] == pytest.approx([-0.01815, -0.12693], abs=1e-5)


@pytest.mark.parametrize(
    ("limits", "counts"),
    [
        ({}, [450, 225, 0, 135, 90]),
        ({"top_p": 0.8}, [500, 250, 0, 150]),
        ({"top_k": 2}, [600, 300]),
        ({"top_k": 2, "top_p": 0.6}, [900]),
    ],
)
def test_sampling_follows_the_distribution(limits, counts):
    logits = torch.tensor([0.5, 0.25, 0.0, 0.15, 0.1]).log()
    found = drawn(logits, [(index + 0.5) / 900 for index in range(900)], **limits)
    assert np.bincount([each.token for each in found]).tolist() == counts
    assert found[0].logprob == pytest.approx(np.log(counts[0] / 900), abs=1e-6)


@pytest.mark.parametrize(("top_p", "top_k"), [(0.9, None), (0.3, None), (0.7, 50), (1.0, 9000)])
def test_the_mask_is_what_transformers_would_keep(top_p, top_k):
    logits = torch.randn(1, 5000, generator=torch.Generator().manual_seed(0))
    kept = TopPLogitsWarper(top_p)(
        None, TopKLogitsWarper(top_k or 5000)(None, logits.double() / 0.7)
    )
    (found,) = drawn(logits[0], [0.5], 0.7, top_p=top_p, top_k=top_k)
    assert sorted(found.allowed) == kept[0].isfinite().nonzero()[:, 0].tolist()


def test_a_model_that_cannot_fit_is_refused(tiny_model):
    huge = Architecture.of(models.config("llama", vocab_size=10**12))
    with pytest.raises(UserError, match="holds the whole model"):
        check_room(huge, torch.float32, CPU)


def test_each_replica_ends_a_response_with_its_stop_string(tiny_model, prompts, tmp_path):
    rollout = {
        "stop": ["<s>", "ab", "7", "\n"],
        "save": True,
        "max_new_tokens": 40,
        "group_size": 16,
    }
    config = sampling_config(tiny_model(), prompts, tmp_path, rollout=rollout, train={"steps": 1})
    run_ranks(2, megatron_rl.train, config)
    assert_responses_end_in_place(saved_rows(config, 1), config)
