# GRPO (Shao et al., 2024) averages the loss within each response and then over responses, and adds
# a KL penalty against the starting model.
# The recipe is set up for the quick start's task. For your own task, override model.path, data and
# rewards.
output_dir: runs/grpo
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
  reduction: sequence_mean
  kl_coef: 0.04
optimizer:
  lr: 1.0e-5
train:
  steps: 12
