"""The built-in reward `reward_model`, which scores episodes with a Hugging Face classifier.

torch and Transformers are imported only in the process that loads the model.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_rl.chat.turn_tokens import any_of, control_tokens
from megatron_rl.config.model_rewards import RewardModelOptions
from megatron_rl.data.messages import Messages, normalize_message
from megatron_rl.rollout.image_forms import as_placeholders
from megatron_rl.runtime.errors import CallFailed, UserError


class RewardModel:
    """A reward function that gives each episode a sequence classifier's logit.

    Args:
        options: The fields of `RewardModelOptions`.

    Raises:
        UserError: The model cannot be loaded, or is not a trained classifier with one score.
    """

    def __init__(self, **options: Any) -> None:
        from transformers import AutoConfig, AutoTokenizer

        self._options = RewardModelOptions(**options)
        self._description = f"the reward model `{self._options.path}`"
        folder = Path(self._options.path).expanduser()
        self._path = str(folder) if folder.is_dir() else self._options.path
        # The small files come first, so that a wrong model is refused before its weights are read.
        with self._loading():
            config = AutoConfig.from_pretrained(self._path, trust_remote_code=False)
        self._output_index = self._check_config(config)
        with self._loading():
            self._tokenizer = AutoTokenizer.from_pretrained(self._path, trust_remote_code=False)
        added_tokens = self._tokenizer.added_tokens_decoder.values()
        if len(self._tokenizer) <= len(added_tokens):  # AutoTokenizer found none of its files.
            raise UserError(f"{self._description} has no tokenizer: save one in its folder")
        self._special_token = any_of(_tokens_to_remove(self._tokenizer))

        text_config = config.get_text_config()
        positions = getattr(text_config, "max_position_embeddings", None) or float("inf")
        model_limit = min(positions, self._tokenizer.model_max_length)
        self._max_length = self._options.max_length or model_limit
        # A decoder is read at its last token that is not padding. TRL picks the same padding token.
        pad_id = self._tokenizer.pad_token_id
        text_config.pad_token_id = self._tokenizer.eos_token_id if pad_id is None else pad_id
        text_config.use_cache = False
        self._model = self._load_weights(config)

    def __call__(
        self,
        prompts: Sequence[str | Messages],
        completions: Sequence[str | Messages],
        conversations: Sequence[str | Messages] = (),
    ) -> list[float]:
        """Return the classifier's logit for each prompt followed by its completion.

        The classifier reads only text, so it gets a placeholder for each image.

        Args:
            prompts: The prompts, each a string or a list of messages.
            completions: What follows each prompt, in the same form.
            conversations: The whole episodes, if they had more turns. The trainer supplies this.

        Raises:
            CallFailed: A text is too long for the model. A run then scores the others without it.
            UserError: A prompt is a chat, and the classifier has no chat template.
        """
        import torch

        pairs: Any = zip(prompts, completions, strict=True)
        wholes = conversations or [prompt + completion for prompt, completion in pairs]
        inputs = list(map(self._encode, prompts, wholes))
        # Each text has a forward pass of its own, so no padding is computed, and a score does not
        # depend on the other texts.
        with torch.inference_mode():
            outputs = [self._model(**encoded.to(self._model.device)) for encoded in inputs]
        return [output.logits[0, self._output_index].item() for output in outputs]

    def _encode(self, prompt: str | Messages, whole: str | Messages) -> Any:
        """Return the model's inputs for one episode, which starts with `prompt` or replaces it."""
        tokenizer = self._tokenizer
        prompt = as_placeholders(prompt)
        whole = as_placeholders(whole)
        prompt_length = len(prompt) if whole[: len(prompt)] == prompt else 0
        whole = whole[:prompt_length] + self._without_special_tokens(whole[prompt_length:])
        if isinstance(whole, str):
            text = whole
            # TRL adds no tokens. But an encoder such as BERT reads its score at the CLS token.
            add_special_tokens = self._options.add_special_tokens
            if add_special_tokens is None:
                add_special_tokens = tokenizer.cls_token is not None
        elif tokenizer.chat_template:
            text = tokenizer.apply_chat_template(list(map(_as_plain, whole)), tokenize=False)
            add_special_tokens = False
        else:
            raise UserError(
                f"{self._description} has no chat template, so it cannot score a chat: add one to "
                "its tokenizer, or use prompts that are strings"
            )
        encoded = tokenizer(
            text, add_special_tokens=add_special_tokens, return_tensors="pt", verbose=False
        )
        length = encoded["input_ids"].shape[1]
        if length > self._max_length:
            raise CallFailed(
                f"an episode has {length:,} tokens, and {self._description} takes at most "
                f"{self._max_length:,}. Lower rollout.max_new_tokens or data.max_prompt_tokens, or "
                "set the option `max_length` if the model can read more"
            )
        return encoded

    def _without_special_tokens(self, value: Any) -> Any:
        """Remove the classifier's special tokens from all strings, so that none can forge a turn.

        TRL's completions lack such tokens too, because it drops them as it decodes.
        """
        if isinstance(value, dict):
            clean = self._without_special_tokens
            return {clean(key): clean(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._without_special_tokens, value))
        # Removing a token can join the two halves of another.
        while isinstance(value, str) and (shorter := self._special_token.sub("", value)) != value:
            value = shorter
        return value

    def _check_config(self, config: Any) -> int:
        """Check that the model is a classifier, and return the index of the logit to use."""
        classes = config.architectures or []
        if classes and not any(name.endswith("ForSequenceClassification") for name in classes):
            raise UserError(
                f"{self._description} is a {classes[0]}, and not one of Transformers' sequence "
                "classifiers. To have a chat model grade responses, use the reward `judge`"
            )
        labels = {label: index for index, label in config.id2label.items()}
        label = self._options.label
        if label is None and len(labels) == 1:
            return 0
        if label not in labels:
            raise UserError(
                f"{self._description} has the outputs {', '.join(labels)}: set the option `label` "
                "to the one whose logit is the reward"
            )
        return labels[label]

    def _load_weights(self, config: Any) -> Any:
        import transformers

        transformers.logging.disable_progress_bar()
        with self._loading():
            model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                self._path,
                config=config,
                dtype=self._options.dtype,
                trust_remote_code=False,
                use_kernels=False,  # Transformers would download them from the Hub and run them.
                weights_only=True,
                output_loading_info=True,
            )
            model.to(self._options.device)
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"{self._description} has no weights for `{missing[0]}`, so its scores would be "
                "random. It must be a trained sequence classifier"
            )
        return model

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The errors of Transformers and the Hub share no base class.
            reason = str(error).strip().partition("\n")[0]
            if reason.startswith("Repo id must"):
                reason = "there is no such folder"
            elif "custom code" in reason:
                reason = "it needs code from its repository, which is never run"
            raise UserError(f"cannot load {self._description}: {reason}") from error


def _tokens_to_remove(tokenizer: Any) -> list[str]:
    """Return the special tokens, and any others with which the chat template marks a turn."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    if not tokenizer.chat_template:
        return special
    # DeepSeek's role tokens are not marked as special.
    chat = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    return special + [token for token in control_tokens(tokenizer) if token in text]


def _as_plain(message: dict[str, Any]) -> dict[str, Any]:
    """Return a message whose content is a string, and whose calls' arguments are dicts."""
    plain = normalize_message(message, False, "a message for the reward model")
    return {name: value for name, value in plain.items() if name in message or name == "content"}
