"""SFT examples in `messages` or `prompt` and `completion`: what is trained, in which context."""

import functools
import json

import datasets
import pandas
import pytest
import tokenizers

from megatron_rl import RolloutFiles, RolloutLoader, UserError
from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.config.prompts import GivenRows
from tests.support import chats, models
from tests.support.chats import ADD, SYSTEM, assistant, calling, user
from tests.support.rollouts import write

CHAT = [SYSTEM, user("Hi"), assistant("Hello"), *calling({"a": 3}), assistant("It is 3.")]


def read_texts(rows, tokenizer):
    """Read SFT examples, and return each group as a list of (prompt, response) texts."""
    source = GivenRows(rows, "data") if isinstance(rows, list | datasets.Dataset) else rows
    return [
        [(tokenizer.decode(s.prompt_ids), tokenizer.decode(s.response_ids)) for s in group]
        for group in RolloutFiles(source, tokenizer, needs_rewards=False)
    ]


# SmolLM2's template has no tools, so such a row is left out.
@pytest.mark.parametrize("template", [name for name in chats.TEMPLATES if name != "smollm2"])
def test_each_turn_has_the_prompt_that_inference_would_give_it(template, full_size_tokenizers):
    hf_tokenizer, tokenizer = full_size_tokenizers(template)
    (group,) = RolloutFiles(
        GivenRows([{"messages": CHAT, "tools": [ADD]}], "data"), tokenizer, needs_rewards=False
    )
    render = functools.partial(hf_tokenizer.apply_chat_template, tools=[ADD], return_dict=False)
    for sample, index in zip(group, (2, 4, 6), strict=True):
        assert sample.prompt_ids.tolist() == render(CHAT[:index], add_generation_prompt=True)
        ids = [*sample.prompt_ids, *sample.response_ids]
        assert hf_tokenizer.decode(ids) == hf_tokenizer.decode(render(CHAT[: index + 1])).rstrip()
        assert ids[-1] == hf_tokenizer.eos_token_id


def test_reasoning_is_trained_and_then_dropped_from_the_history(full_size_tokenizers):
    messages = [user("A?"), assistant("B", reasoning_content="Hm."), user("C?"), assistant("D")]
    _, tokenizer = full_size_tokenizers("qwen3")
    (turns,) = read_texts([{"messages": messages}], tokenizer)
    (_, first_response), (second_prompt, _) = turns
    assert first_response == "<think>\nHm.\n</think>\n\nB<|im_end|>"
    assert second_prompt.endswith(
        "assistant\nB<|im_end|>\n<|im_start|>user\nC?<|im_end|>\n<|im_start|>assistant\n"
    )


def with_template(folder, template):
    """Return the tiny model's tokenizer with another chat template."""
    tokenizer = models.tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return Tokenizer(folder)


def test_a_template_may_move_the_system_message_into_the_last_user_turn(tmp_path):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.last %}"
        "{{ messages[0].content }}{% endif %}{{ m.content }}]{% else %}{{ m.content }}</s>"
        "{% endif %}{% endfor %}"
    )
    groups = read_texts([{"messages": CHAT[:3]}], with_template(tmp_path, template))
    assert groups == [[("[Be brief.Hi]", "Hello</s>")]]


def test_a_message_that_the_model_could_not_have_written_is_refused(tmp_path):
    tokenizer = with_template(tmp_path, models.TEMPLATE.replace("<s>a:", "<s>a:Sure,"))
    with pytest.raises(UserError, match=r"row 1: .*opens a response with .*Sure,.*message 3"):
        read_texts([{"messages": CHAT[:3]}], tokenizer)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "ca", "completion": "bab"}, [("ca", "bab</s>")]),
        ({"prompt": [user("q")], "completion": "r"}, [("<s>u:q</s><s>a:", "r</s>")]),
        (
            {"prompt": [user("p"), assistant("shown"), user("q")], "completion": [assistant("r")]},
            [("<s>u:p</s><s>a:shown</s><s>u:q</s><s>a:", "r</s>")],
        ),
        (
            {
                "prompt": "p",
                "messages": [
                    user("p"),
                    assistant("no", weight=0),
                    user("q"),
                    assistant("r"),
                    user("s"),
                ],
            },
            [("<s>u:p</s><s>a:no</s><s>u:q</s><s>a:", "r</s>")],
        ),
        (
            {"prompt": [user("q"), assistant("be")], "completion": "gun"},
            [("<s>u:q</s><s>a:be", "gun</s>")],
        ),
        ({"prompt": "p", "completion": '[{"role": "x"}]'}, [("p", '[{"role": "x"}]</s>')]),
        (
            {"messages": [user("q"), assistant("r")], "prompt": "", "completion": ""},
            [("<s>u:q</s><s>a:", "r</s>")],
        ),
        ({"prompt": "p", "response": "r", "messages": "an unrelated column"}, [("p", "r</s>")]),
    ],
)
def test_each_form_of_example_trains_the_expected_text(row, expected, tiny_tokenizer):
    assert read_texts([row], tiny_tokenizer) == [expected]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user("q")]}, "no message is the assistant's"),
        ({"messages": [{"speaker": "human", "text": "q"}]}, "`role` and `content`"),
        ({"messages": CHAT, "metadata": "mine"}, "`metadata` must be an object"),
        ({"completion": "r"}, "needs a `prompt`"),
        ({"prompt": 3, "completion": [assistant("r")]}, "strings or messages"),
        ({"text": "q r"}, "needs `prompt_ids` or `prompt`; it has text"),
    ],
)
def test_a_malformed_example_is_refused_by_row(row, message, tiny_tokenizer):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        read_texts([row], tiny_tokenizer)


def test_examples_in_an_rl_run_are_refused_with_a_hint_at_sft(tmp_path):
    with pytest.raises(UserError, match=r"read with `loss.policy: sft`"):
        RolloutFiles(write(tmp_path / "rows.jsonl", [{"messages": CHAT}]))


def test_every_file_format_gives_the_same_samples(full_size_tokenizers, tmp_path):
    """Equal rows stay separate groups, and the null fields that Arrow adds reach no template."""
    rows = [{"messages": CHAT}, {"messages": CHAT[:3]}, {"messages": CHAT[:3]}]
    _, tokenizer = full_size_tokenizers("qwen2_5")
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet(tmp_path / "rows.parquet")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    pandas.DataFrame(rows).to_csv(tmp_path / "rows.csv")
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    expected = read_texts(rows, tokenizer)
    assert list(map(len, expected)) == [3, 1, 1]
    for source in (dataset, write(tmp_path / "rows.jsonl", rows), *tmp_path.iterdir()):
        assert read_texts(source, tokenizer) == expected, source


def test_only_the_training_split_is_read_and_a_transform_is_applied(tiny_tokenizer, tmp_path):
    row = {"prompt": "p", "completion": "r"}
    write(tmp_path / "train.jsonl", [row])
    write(tmp_path / "test.jsonl", [row | {"completion": "held out"}])
    assert read_texts(tmp_path, tiny_tokenizer) == [[("p", "r</s>")]]
    transformed = datasets.Dataset.from_list([row]).with_transform(
        lambda rows: rows | {"completion": ["t"] * len(rows["prompt"])}
    )
    assert read_texts(transformed, tiny_tokenizer) == [[("p", "t</s>")]]


def test_examples_with_rewards_are_grouped_by_their_prompts(tiny_tokenizer):
    rows = [{"prompt": "p", "completion": text, "reward": 1} for text in "rs"]
    rows += [{"messages": [user("p"), assistant(text)], "reward": 1} for text in "rst"]
    assert list(map(len, read_texts(rows, tiny_tokenizer))) == [2, 3]


def test_a_tokenizer_that_adds_a_leading_space_adds_none_to_a_completion(tmp_path):
    tokens = {token: number for number, token in enumerate(["</s>", "▁", "\n", "q", "r", "▁r"])}
    hf_tokenizer = models.tokenizer()
    hf_tokenizer.backend_tokenizer.model = tokenizers.models.BPE(tokens, [("▁", "r")])
    hf_tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    hf_tokenizer.save_pretrained(tmp_path)
    rows = GivenRows([{"prompt": "q ", "completion": "r"}], "rows")
    ((sample,),) = RolloutFiles(rows, tmp_path, needs_rewards=False)
    assert sample.response_ids[0] == tokens["r"]


def test_rollout_loader_packs_examples_that_have_no_reward(tiny_model):
    groups = RolloutFiles(
        GivenRows([{"prompt": "p", "completion": "r"}], "rows"), tiny_model(), needs_rewards=False
    )
    (step,) = RolloutLoader(groups, needs_rewards=False)
    assert (step.micro_batches[0].loss_mask.sum(), step.metrics["unscored_trajectories"]) == (2, 0)
