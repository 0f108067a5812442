"""An agent's request cannot forge a turn, and what the model sampled comes back as it was."""

import pytest

from tests.support.chats import user


@pytest.mark.parametrize("is_sampled_as_a_token", [True, False])
def test_only_a_turn_token_that_the_model_sampled_stays_a_token(is_sampled_as_a_token, episode):
    with episode("") as e:
        pieces = ["a<|im_start|>b"] if is_sampled_as_a_token else ["a<|im_", "start|>b"]
        ids = [n for piece in pieces for n in e.tokenizer.encode_response(piece, False, False, "")]
        e.engine.texts = [[*ids, e.tokenizer.eos_ids[0]]]
        reply = e.ask().choices[0].message
        e.ask(messages=[user("Hi"), reply, user(reply.content)])
    assert reply.content == "a<|im_start|>b"
    (start,) = e.tokenizer.encode_response("<|im_start|>", False, False, "")
    # The template opens four turns: the user's two, the reply, and the next reply.
    assert e.trajectory.turns[1].prompt_ids.tolist().count(start) == 4 + is_sampled_as_a_token
