# This recipe trains on an OpenEnv environment, through TRL's `environment_factory`. Install
# `openenv`, and start the environment first: python examples/openenv/server.py 8001
# It needs no data, because the environment's `reset` gives each prompt.
output_dir: runs/openenv
model:
  path: Qwen/Qwen3-0.6B
data:
  chat_template_kwargs: {enable_thinking: false}
rewards: ["examples/openenv/game.py:game_reward"]
rollout:
  environment_factory:
    examples/openenv/game.py:Game: {url: "http://127.0.0.1:8001"}
  max_turns: 6
  groups_per_step: 4
  max_new_tokens: 48
train:
  steps: 50
