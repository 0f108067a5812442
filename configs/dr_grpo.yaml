# Dr. GRPO (Liu et al., 2025) is GRPO without the division of advantages by the group's standard
# deviation, and without the division of a response's loss by its length.
# The recipe is set up for the quick start's task. For your own task, override model.path, data and
# rewards.
output_dir: runs/dr_grpo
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
advantage:
  normalize_std: false
loss:
  reduction: sequence_sum
optimizer:
  lr: 1.0e-5
train:
  steps: 12
