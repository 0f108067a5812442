"""Check that an agent's request cannot forge a turn, and that a sampled turn token stays one."""

import pytest

from tests.support.chats import user


@pytest.mark.parametrize("is_sampled_as_a_token", [True, False])
def test_only_a_turn_token_that_the_model_sampled_stays_a_token(is_sampled_as_a_token, episode):
    with episode("") as opened:
        pieces = ["a<|im_start|>b"] if is_sampled_as_a_token else ["a<|im_", "start|>b"]
        ids = [
            token_id
            for piece in pieces
            for token_id in opened.tokenizer.encode_response(piece, False, False, "")
        ]
        opened.engine.texts = [[*ids, opened.tokenizer.eos_ids[0]]]
        reply = opened.ask().choices[0].message
        opened.ask(messages=[user("Hi"), reply, user(reply.content)])
    assert reply.content == "a<|im_start|>b"
    (start,) = opened.tokenizer.encode_response("<|im_start|>", False, False, "")
    # The template opens four turns: the user's two, the reply, and the next reply.
    assert opened.trajectory.turns[1].prompt_ids.tolist().count(start) == 4 + is_sampled_as_a_token
