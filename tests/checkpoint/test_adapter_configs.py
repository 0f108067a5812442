"""Each field of PEFT's `LoraConfig` either gives PEFT's logits here, or is refused by name."""

import dataclasses
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from megatron_rl import UserError
from megatron_rl.checkpoint.peft import CONFIG, WEIGHTS, read_adapter
from megatron_rl.checkpoint.peft_config import HARMLESS_FIELDS, PeftConfig
from megatron_rl.checkpoint.source import ModelSource, hf_tensors
from megatron_rl.model.lora.adapter import merge_adapter
from tests.support import models

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

IDS = torch.arange(5, 45, 3)[None]
TARGETS = ["q_proj", "v_proj", "up_proj"]
SUPPORTED = [
    {"r": 2, "lora_alpha": 0.5},
    {"use_rslora": True, "rank_pattern": {"v_proj": 5}},
    {"alpha_pattern": {r"^model\.layers\.1\.mlp\.up_proj": 9, "_proj": 1, ".*q_proj": 2}},
    {"target_modules": "all-linear", "exclude_modules": ["o_proj"]},
    {"target_modules": r".*\.0\..*_proj", "exclude_modules": ".*mlp.*"},
    {"target_modules": None},
    {"layers_to_transform": 1},
    {"layers_to_transform": [0], "layers_pattern": "layers"},
    {"lora_dropout": 0.3, "task_type": "CAUSAL_LM", "ensure_weight_tying": True},
    *({"init_lora_weights": start} for start in (False, "gaussian", "orthogonal", "nora", "mica")),
]
# These edits to a config leave the tensors of a saved adapter valid.
HARMLESS_EDITS = [
    {"fan_in_fan_out": True},
    {"init_lora_weights": "eva", "eva_config": {"rho": 2.0}},
    {"target_modules": "all-linear"},
    {"target_modules": [*TARGETS, "k_proj"]},
    {"a_future_switch": False, "a_future_config": None},
    {"auto_mapping": {"base_model_class": "LlamaForCausalLM"}, "revision": "main"},
]
UNSUPPORTED = {
    "use_dora": True,
    "use_qalora": True,
    "lora_bias": True,
    "modules_to_save": ["lm_head"],
    "layer_replication": [[0, 2], [1, 2]],
    "trainable_token_indices": [0],
    "alora_invocation_tokens": [5],
    "megatron_config": {"tensor_model_parallel_size": 2},
    "arrow_config": {"top_k": 2},
    "use_bdlora": {"nblocks": 2},
    "kasa_config": {"beta": 0.1},
    "velora_config": {"num_groups": 2},
    "monteclora_config": {"num_samples": 2},
}
REFUSED = [
    *UNSUPPORTED.items(),
    *(("init_lora_weights", start) for start in ("pissa_niter_4", "olora", "corda", "astra")),
    *(("init_lora_weights", start) for start in ("loftq", "lora_ga")),
    ("init_lora_weights", "pissa"),
    ("a_future_switch", True),
    ("peft_type", "IA3"),
    ("lora_alpha", "32"),
    ("bias", "all"),
    ("task_type", "SEQ_CLS"),
    ("use_rslora", "false"),
    ("lora_alpha", float("nan")),
    ("alpha_pattern", {"*_proj": 3}),
    ("alpha_pattern", ["q_proj"]),
    # With these values, PEFT would fail, or would silently leave some of the tensors out.
    ("r", 8),
    ("rank_pattern", {"v_proj": 2}),
    ("target_modules", ["q_proj"]),
    ("target_modules", "q_proj,v_proj,up_proj"),
    ("exclude_modules", ["up_proj"]),
    ("layers_to_transform", [1]),
]


def save_with_peft(model, folder, **settings):
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 5, "target_modules": TARGETS} | settings
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.1)
    adapted.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    return save_with_peft(model, tmp_path_factory.mktemp("adapter"))


def edited(adapter, folder, fields):
    """Copy an adapter to `folder`, and overwrite some fields of its config."""
    shutil.copytree(adapter, folder)
    (folder / CONFIG).write_text(json.dumps(json.loads((adapter / CONFIG).read_text()) | fields))
    return folder


def assert_gives_pefts_logits(base, folder, loader=AutoModelForCausalLM):
    """Check that our merge of the adapter in `folder` gives the logits that PEFT gives."""
    source = ModelSource(base)
    model = source.architecture()
    adapter = read_adapter(folder, model)
    frozen = hf_tensors(source.weights(model), model)
    merged_model = loader.from_pretrained(base)
    base_logits = merged_model(input_ids=IDS).logits
    views = model.storage.views(merged_model.state_dict())
    for name, tensor in merge_adapter(frozen, adapter.lora.table(model), adapter.factors(model)):
        views[name].copy_(tensor)
    peft_model = peft.PeftModel.from_pretrained(loader.from_pretrained(base), folder)
    expected = peft_model(input_ids=IDS).logits
    torch.testing.assert_close(merged_model(input_ids=IDS).logits, expected, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(base_logits, expected, atol=1e-3)


def test_every_field_of_the_installed_peft_is_supported_ignored_or_refused():
    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert fields <= {*PeftConfig.model_fields, *HARMLESS_FIELDS, *UNSUPPORTED}


@pytest.mark.parametrize("settings", SUPPORTED, ids=str)
def test_an_adapter_that_peft_saved_gives_its_logits(settings, tiny_model, tmp_path):
    save_with_peft(AutoModelForCausalLM.from_pretrained(tiny_model()), tmp_path, **settings)
    assert_gives_pefts_logits(tiny_model(), tmp_path)


@pytest.mark.parametrize("fields", HARMLESS_EDITS, ids=str)
def test_an_edited_config_gives_pefts_logits(fields, saved, tiny_model, tmp_path):
    assert_gives_pefts_logits(tiny_model(), edited(saved, tmp_path / "adapter", fields))


def test_a_pattern_matches_the_whole_name_in_a_model_with_a_vision_tower(tmp_path):
    base = models.save_with_vision("gemma3", tmp_path / "model")
    folder = save_with_peft(
        AutoModelForImageTextToText.from_pretrained(base),
        tmp_path / "adapter",
        target_modules=".*language_model.*q_proj",
        alpha_pattern={"model.language_model.layers.0.self_attn.q_proj": 40},
    )
    assert_gives_pefts_logits(base, folder, AutoModelForImageTextToText)


@pytest.mark.parametrize(("name", "value"), REFUSED, ids=str)
def test_a_field_that_would_change_the_logits_is_refused_by_name(
    name, value, saved, tiny_model, tmp_path
):
    folder = edited(saved, tmp_path / "adapter", {name: value})
    with pytest.raises(UserError, match=rf"{CONFIG}.*(has {name}: |`{name}`)"):
        read_adapter(folder, ModelSource(tiny_model()).architecture())


def test_a_scale_that_peft_changes_as_it_stacks_experts_is_refused(
    tiny_model, tiny_adapter, tmp_path
):
    folder = edited(tiny_adapter("qwen3_moe"), tmp_path / "adapter", {"use_rslora": True})
    with pytest.raises(UserError, match=r"`use_rslora`.*experts that have a tensor each"):
        read_adapter(folder, ModelSource(tiny_model("qwen3_moe")).architecture())


def test_names_that_peft_would_skip_are_refused(saved, tiny_model, tmp_path):
    folder = edited(saved, tmp_path / "adapter", {})
    tensors = load_file(folder / WEIGHTS)
    save_file({f"_orig_mod.{name}": tensors[name] for name in tensors}, folder / WEIGHTS)
    with pytest.raises(UserError, match=r"must begin with base_model\.model\.model\.layers"):
        read_adapter(folder, ModelSource(tiny_model()).architecture())


@pytest.mark.parametrize(("text", "words"), [("[]", "a JSON object"), ("{}", "has no peft_type")])
def test_a_file_that_is_no_adapter_config_is_refused(text, words, saved, tiny_model, tmp_path):
    folder = edited(saved, tmp_path / "adapter", {})
    (folder / CONFIG).write_text(text)
    with pytest.raises(UserError, match=words):
        read_adapter(folder, ModelSource(tiny_model()).architecture())
