# CISPO (MiniMax, 2025) uses the clipped policy ratio as a weight on each token's logprob, so
# clipped tokens still get a gradient.
# The recipe is set up for the quick start's task. For your own task, override model.path, data and
# rewards.
output_dir: runs/cispo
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
  policy: cispo
  clip_low: 1.0  # This removes the lower clipping bound.
  clip_high: 4.0
optimizer:
  lr: 1.0e-5
train:
  steps: 12
  minibatches: 2
