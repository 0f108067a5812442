# IcePop drops the tokens on which the trainer and the sampler disagree too much. It is written as a
# custom loss, in examples/algorithms.py, which logs the share of dropped tokens as loss/popped.
# The recipe is set up for the quick start's task. For your own task, override model.path, data and
# rewards.
output_dir: runs/icepop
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
  policy:
    examples/algorithms.py:icepop: {low: 0.5, high: 5.0}
optimizer:
  lr: 1.0e-5
train:
  steps: 12
