"""Helpers that build chats, and published chat templates on SmolLM2's real tokenizer."""

import functools
from importlib.resources import files

import transformers
from tokenizers import processors

from megatron_rl.checkpoint.source import ModelSource
from tests.support import models

# This maps each template to its BOS token and the token that ends its turns.
TEMPLATES = {
    "qwen3": ("<bos>", "<|im_end|>"),
    "qwen2_5": ("<bos>", "<|im_end|>"),
    "llama3_1": ("<|begin_of_text|>", "<|eot_id|>"),
    "mistral_medium_3_5": ("<s>", "</s>"),
    "smollm2": ("<bos>", "<|im_end|>"),
}
CONTROL_TOKENS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[INST]", "[/INST]"),
    *("<|start_header_id|>", "<|end_header_id|>"),
]


def tool(name, **properties):
    """Return the OpenAI-style schema of a tool, with one keyword argument for each parameter."""
    parameters = {"type": "object", "properties": properties}
    function = {"description": "Does it.", "name": name, "parameters": parameters, "strict": False}
    return {"type": "function", "function": function}


def user(content):
    """Return a user message with this content."""
    return {"role": "user", "content": content}


def assistant(content, **fields):
    """Return an assistant message with this content and any further fields."""
    return {"role": "assistant", "content": content, **fields}


def calling(arguments):
    """Return a chat with a question, a call of `add` with these arguments, and its result."""
    function = {"name": "add", "arguments": arguments}
    return [
        user("Add."),
        assistant("", tool_calls=[{"id": "call00001", "type": "function", "function": function}]),
        {"role": "tool", "content": "3", "tool_call_id": "call00001"},
    ]


ADD = tool("add", a={"type": "integer"})
FIND = tool("find", text={"type": "string"})
SYSTEM = {"role": "system", "content": "Be brief."}
ROWS = {
    "plain": {"prompt": [user('  Say "é",\n\tthen stop; ok')]},
    "history": {"prompt": [SYSTEM, user("Hi"), assistant("Hello"), user("Again")]},
    "a tool": {"prompt": [user("Add.")], "tools": [ADD]},
    "another tool": {"prompt": [user("Find.")], "tools": [FIND]},
    "no tools": {"prompt": [user("Hi")], "tools": []},
    "a call": {"prompt": calling({"a": 3}), "tools": [ADD]},
    "no thinking": {"prompt": [user("Hi")], "chat_template_kwargs": {"enable_thinking": False}},
    "continued": {"prompt": [user("Count."), assistant("One, two,")]},
}
# Each pair has a row as an API client would send it, and a plain row that must give the same ids.
AS_SENT = {
    "parts": ({"prompt": [user([{"type": "text", "text": "Hi"}])]}, {"prompt": [user("Hi")]}),
    "arguments as text": ({"prompt": calling('{"a": 3}'), "tools": [ADD]}, ROWS["a call"]),
}


@functools.cache
def _smollm_folder():
    return ModelSource.find(models.SMOLLM, weights=False).folder


def tokenizer(template, eos=None):
    """Build a Transformers tokenizer with SmolLM2's vocabulary and one of TRL's chat templates.

    The tokenizer adds a BOS to each text, so that tests notice if a prompt gets two.

    Args:
        template: A key of `TEMPLATES`.
        eos: The tokenizer's EOS token. By default it is the token that ends the template's turns.
    """
    bos, end_of_turn = TEMPLATES[template]
    core = transformers.AutoTokenizer.from_pretrained(_smollm_folder()).backend_tokenizer
    core.add_special_tokens([bos, end_of_turn, *CONTROL_TOKENS])
    core.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=bos,
        eos_token=eos or end_of_turn,
        chat_template=(files("trl") / "chat_templates" / f"{template}.jinja").read_text("utf-8"),
    )
