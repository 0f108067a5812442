# This recipe runs supervised fine-tuning on 32 examples of the quick start's task, as a warm-up. To
# continue with RL from its result:
#   megatron-rl train quickstart model.path=runs/sft/hf
output_dir: runs/sft
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
rollout:
  source: file
  path: examples/destinations.jsonl
  groups_per_step: 8
  shuffle: true
loss:
  policy: sft
optimizer:
  lr: 2.0e-5
