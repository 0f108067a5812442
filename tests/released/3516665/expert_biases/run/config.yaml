# megatron_rl run folder, format version 1
output_dir: run
seed: 0
model:
  path: model
  dtype: auto
  lora: null
  megatron: {}
parallel:
  tensor: 1
  sequence: true
  pipeline: 1
  virtual_pipeline: 1
  context: 1
  expert: 2
  distributed_optimizer: true
  recompute: none
data:
  path: prompts.jsonl
  eval_path: prompts.jsonl
  prompt_key: prompt
  system_prompt: null
  chat_template_kwargs: {}
  shuffle: true
  max_prompt_tokens: null
rollout:
  source: embedded
  urls: []
  path: null
  shuffle: false
  reward_key: null
  groups_per_step: 2
  group_size: 4
  max_new_tokens: 6
  stop: []
  temperature: 0.8
  top_p: 1.0
  top_k: null
  replay_routing: false
  environment: null
  max_turns: 8
  agent: null
  agent_host: 127.0.0.1
  hook_timeout: 300.0
  episode_timeout: 3600.0
  max_concurrent_episodes: 1024
  filters: []
  refill_rounds: 0
  max_empty_steps: 10
  max_staleness: 0
  save: true
server:
  weight_sync: disk
  concurrency: 256
  timeout: 600.0
  retries: 3
  command: null
  devices: null
  tensor_parallel: 1
rewards:
- reward.py:letters
eval:
  every: 0
  samples: 1
  pass_reward: 1.0
  temperature: 0.0
advantage:
  estimator: grpo
  normalize_std: true
  gamma: 1.0
  lambd: 1.0
loss:
  policy: ppo
  anchor: null
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  sapo_tau_positive: 1.0
  sapo_tau_negative: 1.05
  reduction: token_mean
  denominator: kept
  kl_coef: 0.0
  kl_estimator: k3
  entropy_coef: 0.0
  moe_aux_coef: 0.0
off_policy_correction:
  outlier_token_is_threshold_low: null
  outlier_token_is_threshold_high: null
  token_mask_eps_low: null
  token_mask_eps_high: null
  token_mask_is_threshold_low: null
  token_mask_is_threshold_high: null
  tis_ratio_type: null
  token_tis_ratio_clip_high: 2.0
  sequence_tis_ratio_clip_high: 5.0
  sequence_mask_metric: null
  geo_mask_low: 0.99
  geo_mask_high: 1.01
  product_mask_low: 0.5
  product_mask_high: 2.0
distillation:
  teacher: null
  coef: 1.0
optimizer:
  lr: 0.003
  betas:
  - 0.8
  - 0.9
  eps: 0.01
  weight_decay: 0.1
  clip_grad: 1.0
  schedule: constant
  min_lr: 0.0
  warmup_steps: 0
  offload: false
critic:
  optimizer:
    lr: 1.0e-06
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
    weight_decay: 0.0
    clip_grad: 1.0
    schedule: constant
    min_lr: 0.0
    warmup_steps: 0
    offload: false
  value_clip: 0.2
  warmup_steps: 0
train:
  steps: 2
  minibatches: 1
  micro_batch_tokens: 4096
  share_prefixes: true
  max_minutes: null
  stall_timeout: 600.0
  profile_steps: []
checkpoint:
  every: 50
  keep: 1
  hf_every: 0
report:
  every: 10
  groups: 2
trackers: []
