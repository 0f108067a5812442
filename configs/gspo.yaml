# GSPO (Zheng et al., 2025) uses one policy ratio for a whole response. That ratio stays close to 1,
# so the clipping range is much narrower than PPO's.
# The recipe is set up for the quick start's task. For your own task, override model.path, data and
# rewards.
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
