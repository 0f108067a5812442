# GSPO (Zheng et al., 2025): one ratio for a whole response, with a clip to match.
# Set up for the quick start's task: override model.path, data and rewards for your own.
output_dir: runs/gspo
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
loss:
  policy: gspo
  clip_low: 3.0e-4
  clip_high: 4.0e-4
  reduction: sequence_mean
optimizer:
  lr: 1.0e-5
train:
  steps: 12
  minibatches: 2
