# This recipe trains Qwen3.5-9B with LoRA on one GPU of 80 GB. The run starts a vLLM server on the
# same GPU, which frees its memory while the trainer works. Install vLLM, and the `fla` and `math`
# extras. The trainer's steps have been simulated on a CPU, and have not run on a GPU.
#
#   megatron-rl train configs/qwen3_5_9b_lora.yaml
#
# This is the memory of the trainer with the longest samples, as `train --dry-run --world-size 1`
# estimates it:
#   weights and gradients    0.3 GB
#   optimizer                0.5 GB
#   frozen weights          17.9 GB
#   activations             23.8 GB
#   in all                  42.5 GB
output_dir: runs/qwen3_5_9b_lora
model:
  path: Qwen/Qwen3.5-9B
  lora: {rank: 16, alpha: 32}
data:
  path: prompts.jsonl  # Supply your own file, with the columns `prompt` and `answer`.
  max_prompt_tokens: 1024
rewards: [math]
rollout:
  source: vllm
  groups_per_step: 16
  max_new_tokens: 4096
  filters: [mask_truncated, drop_zero_advantage]
loss:
  clip_high: 0.28  # Clipping has an effect only if train.minibatches is above 1.
off_policy_correction:
  token_mask_eps_low: 0.2
  token_mask_eps_high: 0.28
  tis_ratio_type: token
optimizer:
  lr: 1.0e-5  # LoRA needs about ten times the learning rate of full fine-tuning.
  warmup_steps: 10
checkpoint:
  every: 10
