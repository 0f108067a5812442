# GDPO, as an advantage of your own: each reward is normalised within the group, and their sum
# over the step.
# Set up for the quick start's task: override model.path, data and rewards for your own.
output_dir: runs/gdpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: builtin:destinations
  eval_path: builtin:destinations
rewards:
  - exact_match
  - regex: {pattern: '^\w+$'}
rollout:
  groups_per_step: 4
  group_size: 8
  max_new_tokens: 8
advantage:
  estimator: examples/algorithms.py:gdpo
  normalize_std: batch
optimizer:
  lr: 1.0e-5
train:
  steps: 12
