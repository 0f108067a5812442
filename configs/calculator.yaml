# This recipe trains multi-turn tool use in an environment, on a laptop's CPU. The environment gives
# the reward, so the config lists no reward function.
output_dir: runs/calculator
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/calculator.jsonl
rollout:
  environment: examples/calculator.py:Calculator
  max_turns: 3
  groups_per_step: 4
  max_new_tokens: 14
  temperature: 0.7
  filters: [mask_token_truncated]
optimizer:
  lr: 1.0e-5
checkpoint:
  every: 0
