"""The routes of vLLM and SGLang that a teacher is asked through, answered by Transformers."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.stand_in_model import LONGEST, Refusal
from tests.support.stand_in_routes import Routes


class Teacher(Routes):
    """The routes that both servers have."""

    OWNER = ""

    def __init__(self, model, faults, keys):
        super().__init__(model, faults, keys)
        self.scorer = AutoModelForCausalLM.from_pretrained(model.folder)
        self.tokenizer = AutoTokenizer.from_pretrained(model.folder)

    def authorise(self, route, authorization):
        """It was started without a key."""

    def v1_models(self):
        return {"data": [{"id": "teacher", "owned_by": self.OWNER, "max_model_len": LONGEST}]}

    def detokenize(self, tokens, skip_special_tokens=False):
        return {"text": self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)}

    def tokenize(self, messages):
        if self.faults.get("no_template"):
            raise Refusal(400, "the tokenizer has no chat template")
        ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        return {"tokens": ids}

    def v1_completions(self, model, prompt, max_tokens, temperature, logit_bias):
        (forced,) = map(int, logit_bias)
        stops = forced == self.scorer.generation_config.eos_token_id
        return {
            "choices": [{"finish_reason": "stop" if stops else "length"}],
            "usage": {"completion_tokens": 1 if stops else max_tokens},
        }

    @torch.no_grad()
    def next_logprobs(self, ids):
        """[positions, vocabulary], for the token after each position."""
        return self.scorer(torch.tensor([ids])).logits[0].log_softmax(dim=1).tolist()


class VllmTeacher(Teacher):
    OWNER = "vllm"

    def v1_completions(self, prompt, **body):
        if "logit_bias" in body:
            return super().v1_completions(prompt=prompt, **body)
        *rows, last = self.next_logprobs(prompt)
        if "prompt_logprobs" in body:
            given = [{t: {"logprob": row[t]}} for row, t in zip(rows, prompt[1:], strict=True)]
            return {"choices": [{"prompt_logprobs": [None, *given]}]}
        assert body["logprobs"]
        assert body["return_tokens_as_token_ids"]
        sampled = 9
        named = {f"token_id:{t}": last[t] for t in [sampled, *body["logprob_token_ids"]]}
        return {"choices": [{"logprobs": {"top_logprobs": [named]}}]}


class SglangTeacher(Teacher):
    OWNER = "sglang"

    def server_info(self):
        return {"max_req_input_len": LONGEST}

    def generate(
        self, input_ids, sampling_params, return_logprob, logprob_start_len, token_ids_logprob=()
    ):
        rows = self.next_logprobs(input_ids)[logprob_start_len:-1]
        first, *tokens = input_ids[logprob_start_len:]
        given = [[row[token], token, None] for row, token in zip(rows, tokens, strict=True)]
        named = [[[row[token], token, None] for token in token_ids_logprob] for row in rows]
        details = {"input_token_logprobs": [[None, first, None], *given]}
        if token_ids_logprob:
            details["input_token_ids_logprobs"] = [None, *named]
        return {"meta_info": details}
