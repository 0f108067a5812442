"""Tiny models with awkward sizes, in which no config field has its default."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megatron_rl.commands.verify.synthetic import random_model

VOCAB, EOS, OTHER_EOS = 101, 2, 3
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 24,
    "intermediate_size": 36,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
    "attention_dropout": 0.1,
    "initializer_range": 0.1,
    "use_cache": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    "bos_token_id": 4,
    "eos_token_id": [EOS, OTHER_EOS],
    "pad_token_id": None,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 300.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 300.0,
    "factor": 4.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 32,
}
LINEAR = {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.5}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
EXPERTS = {"num_local_experts": 4, "router_aux_loss_coef": 0.3}

DESIGNS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "num_hidden_layers": 7, "mlp_bias": True}),
    "one_kv_head": (
        "llama",
        {"rope_parameters": LINEAR, "num_key_value_heads": 1, "attention_bias": True},
    ),
    "mistral": ("mistral", {"sliding_window": 5, "tie_word_embeddings": True}),
    "qwen2": (
        "qwen2",
        WINDOW | {"max_window_layers": 1, "rope_parameters": YARN, "tie_word_embeddings": True},
    ),
    "qwen3": (
        "qwen3",
        WINDOW | {"max_window_layers": 1, "attention_bias": True, "num_key_value_heads": 1},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        EXPERTS
        | WINDOW
        | {"moe_intermediate_size": 12, "num_experts_per_tok": 2, "attention_bias": True},
    ),
    "qwen3_moe_normed": (
        "qwen3_moe",
        EXPERTS
        | {
            "moe_intermediate_size": 12,
            "num_experts_per_tok": 3,
            "norm_topk_prob": True,
            "num_hidden_layers": 5,
            # Lowers the gain of each norm. At full gain five layers amplify float32's rounding
            # to most of the tolerance, in Transformers too.
            "rms_norm_eps": 0.3,
        },
    ),
    "mixtral": (
        "mixtral",
        EXPERTS | {"num_experts_per_tok": 3, "sliding_window": 6, "tie_word_embeddings": True},
    ),
}

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)


def config(name, **changes):
    family, fields = DESIGNS[name]
    return transformers.AutoConfig.for_model(family, **COMMON | fields | changes)


def save(name, folder, **changes):
    random_model(config(name, **changes)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def tokenizer():
    """One token a character, and one for "ab". `<end>` is an EOS only in the model's config."""
    tokens = ["<unk>", "\n", "</s>", "<end>", "<s>", *map(chr, range(32, 127)), "ab"]
    core = Tokenizer(
        models.BPE(
            {token: id_ for id_, token in enumerate(tokens)}, [("a", "b")], unk_token="<unk>"
        )
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([]), decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=TEMPLATE,
    )
