# DAPO (Yu et al., 2025) raises the upper clipping bound, averages the loss over tokens, masks
# truncated responses, and replaces zero-advantage groups with new prompts.
# The recipe is set up for the quick start's task. For your own task, override model.path, data and
# rewards.
output_dir: runs/dapo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: builtin:destinations
  eval_path: builtin:destinations
rewards: [exact_match]
rollout:
  groups_per_step: 4
  group_size: 8
  max_new_tokens: 8
  filters: [mask_truncated, drop_zero_advantage]
  refill_rounds: 2
loss:
  clip_low: 0.2
  clip_high: 0.28
  reduction: token_mean
optimizer:
  lr: 1.0e-5
train:
  steps: 12
  minibatches: 2
