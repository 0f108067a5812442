# Dr. GRPO (Liu et al., 2025): no division by the group's spread or by a response's length.
# Set up for the quick start's task: override model.path, data and rewards for your own.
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
