# GDPO normalizes each reward separately within the group, and then normalizes their sum over the
# step. It is written as a custom advantage function, in examples/algorithms.py.
# The recipe is set up for the quick start's task. For your own task, override model.path, data and
# rewards.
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
