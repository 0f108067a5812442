# DAPO's overlong reward shaping lowers the reward of long responses instead of masking them. It is
# written as a custom reward function, in examples/algorithms.py.
# The recipe is set up for the quick start's task. For your own task, override model.path, data and
# rewards.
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
