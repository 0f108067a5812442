"""Published chat templates, as TRL ships them, on a real tokenizer that adds a BOS of its own."""

import functools
from importlib.resources import files

import transformers
from tokenizers import processors

from megatron_rl.checkpoint.source import ModelSource
from tests.support import models

# Each template's BOS, and the token that ends its turns.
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
    parameters = {"type": "object", "properties": properties}
    function = {"description": "Does it.", "name": name, "parameters": parameters, "strict": False}
    return {"type": "function", "function": function}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calling(arguments):
    function = {"name": "add", "arguments": arguments}
    return [
        user("Add."),
        assistant("", tool_calls=[{"id": "call00001", "type": "function", "function": function}]),
        {"role": "tool", "content": "3", "tool_call_id": "call00001"},
    ]


ADD, FIND = tool("add", a={"type": "integer"}), tool("find", text={"type": "string"})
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
# What clients of a server send, and the row of `ROWS`' kind that must give the same ids.
AS_SENT = {
    "parts": ({"prompt": [user([{"type": "text", "text": "Hi"}])]}, {"prompt": [user("Hi")]}),
    "arguments as text": ({"prompt": calling('{"a": 3}'), "tools": [ADD]}, ROWS["a call"]),
}


@functools.cache
def _smollm():
    return ModelSource.find(models.SMOLLM, weights=False).folder


def tokenizer(template, eos=None):
    bos, end_of_turn = TEMPLATES[template]
    core = transformers.AutoTokenizer.from_pretrained(_smollm()).backend_tokenizer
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
