# Qwen3-8B on 2 nodes of 8 GPUs with 80 GB: TP 4 x DP 4. This recipe has not run on GPUs.
#
# Estimated memory for each GPU, which holds 8.2 / 4 = 2.05 billion parameters:
#   weights and gradients      2.05 x (2 + 4) bytes                        12 GB
#   master weights and Adam    2.05 x 12 bytes / DP 4                       6 GB
#   activations                8,192 tokens x 36 layers x 127 kB / TP 4     9 GB
#   in all                                                                 27 GB
#   rank 0 adds the embedded engine: 16 GB of weights, 8 GB of KV cache    51 GB
output_dir: runs/qwen3_8b
model:
  path: Qwen/Qwen3-8B
parallel:
  tensor: 4
data:
  path: prompts.jsonl  # yours: `prompt` and `answer` columns
  max_prompt_tokens: 1024
rewards: [math]
rollout:
  groups_per_step: 64
  group_size: 8
  max_new_tokens: 4096
  filters: [mask_truncated, drop_zero_advantage]
loss:
  clip_high: 0.28
off_policy_correction:
  token_mask_eps_low: 0.2
  token_mask_eps_high: 0.28
optimizer:
  lr: 1.0e-6
  warmup_steps: 10
train:
  micro_batch_tokens: 8192
checkpoint:
  every: 20
