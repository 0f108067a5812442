import pytest

from megatron_rl.rollout.builtin_rewards import exact_match, math, regex


def test_exact_match_takes_numbers_as_they_are_written():
    assert exact_match([" 4\n"] * 5, [4, 4.0, "4", "04", None]) == [1, 1, 1, 0, None]


def test_regex_checks_a_form_or_its_last_capture():
    texts = ["<a>3</a> no,\n<a> 4 </a>", "<a>4</a><a>3</a>", "4"]
    assert regex(texts, r"<a>.*?</a>", [4] * 3) == [1, 1, 0]
    assert regex(texts, r"<a>(.*?)</a>", [4] * 3) == [1, 0, 0]


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("She makes $1,800 a day.", "9 * 200 = <<9*200=1800>>1800\n#### 1,800", 1),
        ("So the answer is 17.", "#### 18", 0),
        (r"It is $\boxed{0.5}$", r"\frac{1}{2}", 1),
        ("The answer is 4", 4.0, 1),
        ("I do not know", "4", 0),
    ],
)
def test_math(response, answer, score):
    assert math([[{"role": "assistant", "content": response}]], [answer]) == [score]
