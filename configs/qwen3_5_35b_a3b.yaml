# This recipe trains Qwen3.5-35B-A3B on 8 nodes, each with 8 GPUs of 80 GB. Four nodes sample on
# SGLang, one step ahead of the trainer. The other four train with tensor parallelism 2 and data
# parallelism 16, and split the experts over 8 of the data-parallel ranks. Install the `fla` and
# `math` extras. The trainer's steps have been simulated on a CPU, and have not run on GPUs.
#
#   SERVER=sglang SERVER_NODES=4 MODEL=Qwen/Qwen3.5-35B-A3B sbatch --nodes 8 --gpus-per-node 8 \
#     launch/slurm_with_servers.sbatch configs/qwen3_5_35b_a3b.yaml runs/qwen3_5_35b_a3b
#
# This is the memory of each trainer GPU with the longest samples, as
# `train --dry-run --world-size 32` estimates it:
#   weights and gradients   19.4 GB
#   optimizer               13.0 GB
#   activations             25.7 GB
#   in all                  58.2 GB
# The estimate assumes that tokens are spread evenly over the experts. To fit longer responses, set
# `parallel.recompute: full`.
output_dir: runs/qwen3_5_35b_a3b
model:
  path: Qwen/Qwen3.5-35B-A3B
parallel:
  tensor: 2
  expert: 8
data:
  path: prompts.jsonl  # Supply your own file, with the columns `prompt` and `answer`.
  max_prompt_tokens: 1024
rewards: [math]
rollout:
  source: sglang
  urls: [http://server0:8000]  # launch/slurm_with_servers.sbatch replaces this list.
  max_staleness: 1
  max_new_tokens: 8192
  groups_per_step: 128
  filters: [mask_truncated, drop_zero_advantage]
loss:
  clip_high: 0.28  # Clipping has an effect only if train.minibatches is above 1.
off_policy_correction:
  token_mask_eps_low: 0.2
  token_mask_eps_high: 0.28
  tis_ratio_type: token
optimizer:
  lr: 1.0e-6
  warmup_steps: 10
train:
  micro_batch_tokens: 8192
checkpoint:
  every: 20
