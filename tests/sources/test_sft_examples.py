"""Rows for SFT: what is trained on, in which context, and from which kinds of file."""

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


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(template):
        theirs, folder = chats.tokenizer(template), tmp_path_factory.mktemp(template)
        theirs.save_pretrained(folder)
        return theirs, Tokenizer(folder)

    return save


def texts(rows, tokenizer):
    """For each group, each turn's prompt and response."""
    source = GivenRows(rows, "data") if isinstance(rows, list | datasets.Dataset) else rows
    return [
        [(tokenizer.decode(s.prompt_ids), tokenizer.decode(s.response_ids)) for s in group]
        for group in RolloutFiles(source, tokenizer, needs_rewards=False)
    ]


# SmolLM2's template has no tools, so such a row is left out.
@pytest.mark.parametrize("template", [name for name in chats.TEMPLATES if name != "smollm2"])
def test_each_turn_has_the_prompt_that_inference_would_give_it(template, saved):
    theirs, ours = saved(template)
    (group,) = RolloutFiles(
        GivenRows([{"messages": CHAT, "tools": [ADD]}], "data"), ours, needs_rewards=False
    )
    render = functools.partial(theirs.apply_chat_template, tools=[ADD], return_dict=False)
    for sample, index in zip(group, (2, 4, 6), strict=True):
        assert sample.prompt_ids.tolist() == render(CHAT[:index], add_generation_prompt=True)
        ids, whole = [*sample.prompt_ids, *sample.response_ids], render(CHAT[: index + 1])
        assert theirs.decode(ids) == theirs.decode(whole).rstrip()
        assert ids[-1] == theirs.eos_token_id


def test_reasoning_is_trained_and_then_dropped_from_the_history(saved):
    messages = [user("A?"), assistant("B", reasoning_content="Hm."), user("C?"), assistant("D")]
    (((_, first), (prompt, _)),) = texts([{"messages": messages}], saved("qwen3")[1])
    assert first == "<think>\nHm.\n</think>\n\nB<|im_end|>"
    assert prompt.endswith(
        "assistant\nB<|im_end|>\n<|im_start|>user\nC?<|im_end|>\n<|im_start|>assistant\n"
    )


def with_template(folder, template):
    tokenizer = models.tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return Tokenizer(folder)


def test_a_template_that_moves_the_system_message(tmp_path):
    moving = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.last %}"
        "{{ messages[0].content }}{% endif %}{{ m.content }}]{% else %}{{ m.content }}</s>"
        "{% endif %}{% endfor %}"
    )
    found = texts([{"messages": CHAT[:3]}], with_template(tmp_path, moving))
    assert found == [[("[Be brief.Hi]", "Hello</s>")]]


def test_a_message_that_the_model_could_not_have_written_is_refused(tmp_path):
    begun = with_template(tmp_path, models.TEMPLATE.replace("<s>a:", "<s>a:Sure,"))
    with pytest.raises(UserError, match=r"row 1: .*opens a response with .*Sure,.*message 3"):
        texts([{"messages": CHAT[:3]}], begun)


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
        ({"prompt": "p", "response": "r", "messages": "the user's own"}, [("p", "r</s>")]),
    ],
)
def test_each_form(row, expected, tiny_model):
    assert texts([row], Tokenizer(tiny_model())) == [expected]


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
def test_a_bad_row_is_named(row, message, tiny_model):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        texts([row], Tokenizer(tiny_model()))


def test_without_sft_the_message_says_what_would_read_them(tmp_path):
    with pytest.raises(UserError, match=r"read with `loss.policy: sft`"):
        RolloutFiles(write(tmp_path / "rows.jsonl", [{"messages": CHAT}]))


def test_every_kind_of_file_gives_the_same(saved, tmp_path):
    """Equal rows stay apart, and Arrow's padding with nulls reaches no template."""
    rows, tokenizer = [{"messages": CHAT}, *[{"messages": CHAT[:3]}] * 2], saved("qwen2_5")[1]
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet(tmp_path / "rows.parquet")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    pandas.DataFrame(rows).to_csv(tmp_path / "rows.csv")
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    expected = texts(rows, tokenizer)
    assert list(map(len, expected)) == [3, 1, 1]
    for source in (dataset, write(tmp_path / "rows.jsonl", rows), *tmp_path.iterdir()):
        assert texts(source, tokenizer) == expected, source


def test_each_pass_of_a_shuffle_has_every_group_once(tmp_path):
    for file in range(2):
        rows = [
            {"prompt_ids": [10 * file + n], "response_ids": [1], "reward": 0} for n in range(10)
        ]
        write(tmp_path / f"{file}.jsonl", rows)
    files = RolloutFiles(tmp_path)
    taken = [int(files.at(position, seed=0)[0].prompt_ids[0]) for position in range(40)]
    assert sorted(taken[:20]) == sorted(taken[20:]) == list(range(20))
    assert taken[:20] not in (taken[20:], list(range(20)))


def test_only_the_training_split_is_read_and_a_transform_is_applied(tiny_model, tmp_path):
    tokenizer, row = Tokenizer(tiny_model()), {"prompt": "p", "completion": "r"}
    write(tmp_path / "train.jsonl", [row])
    write(tmp_path / "test.jsonl", [row | {"completion": "held out"}])
    assert texts(tmp_path, tokenizer) == [[("p", "r</s>")]]
    changed = datasets.Dataset.from_list([row]).with_transform(
        lambda rows: rows | {"completion": ["t"] * len(rows["prompt"])}
    )
    assert texts(changed, tokenizer) == [[("p", "t</s>")]]


def test_examples_with_rewards_are_grouped_by_their_prompts(tiny_model):
    rows = [{"prompt": "p", "completion": text, "reward": 1} for text in "rs"]
    rows += [{"messages": [user("p"), assistant(text)], "reward": 1} for text in "rst"]
    assert list(map(len, texts(rows, Tokenizer(tiny_model())))) == [2, 3]


def test_a_tokenizer_that_adds_a_leading_space_adds_none_to_a_completion(tmp_path):
    tokens = {token: number for number, token in enumerate(["</s>", "▁", "\n", "q", "r", "▁r"])}
    theirs = models.tokenizer()
    theirs.backend_tokenizer.model = tokenizers.models.BPE(tokens, [("▁", "r")])
    theirs.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    theirs.save_pretrained(tmp_path)
    rows = GivenRows([{"prompt": "q ", "completion": "r"}], "rows")
    ((sample,),) = RolloutFiles(rows, tmp_path, needs_rewards=False)
    assert sample.response_ids[0] == tokens["r"]


def test_the_librarys_loader_deals_examples_out(tiny_model):
    groups = RolloutFiles(
        GivenRows([{"prompt": "p", "completion": "r"}], "rows"), tiny_model(), needs_rewards=False
    )
    (step,) = RolloutLoader(groups, needs_rewards=False)
    assert (step.micro_batches[0].loss_mask.sum(), step.metrics["unscored_trajectories"]) == (2, 0)
