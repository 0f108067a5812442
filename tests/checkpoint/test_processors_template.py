"""A chat template that is stored only in `chat_template.json` reaches the export's tokenizer."""

import json

from transformers import AutoTokenizer

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.checkpoint.side_files import SideFiles
from tests.support import models


def test_the_exports_tokenizer_renders_as_the_run_did(tmp_path):
    source = models.save("llama", tmp_path / "model")
    template_file = source / "chat_template.jinja"
    fields = {"chat_template": template_file.read_text()}
    (source / "chat_template.json").write_text(json.dumps(fields))
    template_file.unlink()
    SideFiles.of(source).write(tmp_path / "hf")

    chat = [{"role": "user", "content": "a"}]
    exported = AutoTokenizer.from_pretrained(tmp_path / "hf")
    ids = exported.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert ids == Tokenizer(source).encode_prompt(chat, "the test")
