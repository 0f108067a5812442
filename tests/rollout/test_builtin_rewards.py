import pytest

from megatron_rl.rollout.builtin_rewards import exact_match, math, regex


def test_exact_match_takes_numbers_as_they_are_written():
    assert exact_match([" 4\n"] * 5, [4, 4.0, "4", "04", None]) == [1, 1, 1, 0, None]
    assert exact_match(["0.00002", "10"], [0.00002, 10.0]) == [1, 1]


def test_regex_checks_a_form_or_its_last_capture():
    texts = ["<a>3</a> no,\n<a> 4 </a>", "<a>4</a><a>3</a>", "4"]
    assert regex(texts, r"<a>.*?</a>", [4] * 3) == [1, 1, 0]
    assert regex(texts, r"<a>(.*?)</a>", [4] * 3) == [1, 0, 0]
    assert regex(texts, r"<a>(.*?)</a>|^(\d)$", [4] * 3) == [1, 0, 1]


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("She makes $1,800 a day.", "9 * 200 = <<9*200=1800>>1800\n#### 1,800", 1),
        ("So the answer is 17.", "#### 18", 0),
        (r"It is $\boxed{0.5}$", r"\frac{1}{2}", 1),
        ("The answer is 4", 4.0, 1),
        ("I do not know", "4", 0),
        (r"\boxed{0.00002}", 0.00002, 1),
        (r"\boxed{2}", 0.00002, 0),
        (r"\boxed{0.00002}", "2e-05", 1),
        (r"\boxed{0.0000004}", "0.0000002", 0),
        (r"\boxed{1000000000000000000000}", 1e21, 1),
        (r"\boxed{0.3333333}", r"\frac{1}{3}", 1),
        (r"\boxed{10080}", r"10,\!080", 1),
        (r"\boxed{7}", r"Add $3$ and $4$ to get $\boxed{7}$.", 1),
        (
            r"\boxed{\begin{pmatrix}1\\2\end{pmatrix}}",
            "\\begin{pmatrix}\n1\\\\2\n\\end{pmatrix}",
            1,
        ),
        (r"<think>\boxed{3}</think> \boxed{5}", 5, 1),
        (r"<think>maybe \boxed{5} but wait", 5, 0),
        (r"The final answer is $5$. I hope it is correct. Actually \boxed{7}", 7, 1),
        ("<answer>18</answer>", 18, 1),
        ("#### 18\nQuestion: Tom has 3", 18, 1),
        ("Answer: 18 dollars", 18, 1),
        (r"Answer: 2\sqrt{3}", r"2\sqrt{3}", 1),
        (r"Answer: 2\sqrt{3}", 2, 0),
        (r"\boxed{\text{East}}", "east", 1),
        (r"\boxed{seat}", "east", 0),
        ("#### Step 1: add\n2+3=5\nThe answer is 5", 5, 1),
        ("#### Final answer\nThe answer is 5", 5, 1),
        (r"\boxed{\frac{1}{300}}", 0.003333, 1),
        (r"\boxed{1e-5}", 1e-5, 1),
        (r"\boxed{0.3}", 0.1 + 0.2, 1),
        ("", " ", None),
        ("nan", float("nan"), None),
    ],
)
def test_math(response, answer, score):
    assert math([[{"role": "assistant", "content": response}]], [answer]) == [score]
