# DAPO's overlong shaping, as a reward of your own: long responses lose reward, and are not masked.
# Set up for the quick start's task: override model.path, data and rewards for your own.
output_dir: runs/overlong
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: builtin:destinations
  eval_path: builtin:destinations
rewards:
  - exact_match
  - examples/algorithms.py:overlong: {limit: 8, buffer: 4}
rollout:
  groups_per_step: 4
  group_size: 8
  max_new_tokens: 8
optimizer:
  lr: 1.0e-5
train:
  steps: 12
