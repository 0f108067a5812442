# This recipe trains Qwen3-30B-A3B-Thinking-2507 on samples of up to 128k tokens: prompts of 48k and
# responses of 80k. It takes 12 nodes, each with 8 GPUs of 80 GB. Eight nodes sample on SGLang, one
# step ahead of the trainer. The other four train as one replica, with tensor parallelism 4, context
# parallelism 4 and 2 pipeline stages. They split the experts over the 8 GPUs of a node, and keep
# the optimizer's state in host memory, of which each node needs about 230 GB. The trainer's steps
# have been simulated on a CPU, and have not run on GPUs.
#
#   SERVER=sglang SERVER_NODES=8 MODEL=Qwen/Qwen3-30B-A3B-Thinking-2507 \
#     sbatch --nodes 12 --gpus-per-node 8 launch/slurm_with_servers.sbatch \
#     configs/qwen3_30b_a3b_128k.yaml runs/qwen3_30b_a3b_128k
#
# The weights are broadcast over NCCL. SGLang needs no option for that, but must have the trainer's
# version of NCCL, and use neither pipeline parallelism nor --dp-size. With SERVER=vllm, set
#   SERVER_OPTIONS="--weight-transfer-config '{\"backend\": \"nccl\"}'"
#
# The layout is the first that `plan --gpus 32 --gpu-memory 80` gives. This is the memory of each
# trainer GPU with the longest samples, as
# `train --dry-run --world-size 32` estimates it:
#   weights and gradients   12.0 GB
#   optimizer                0.0 GB
#   activations             55.0 GB
#   in all                  67.0 GB
# The estimate assumes that tokens are spread evenly over the experts. If they are not,
# `parallel='{tensor: 4, context: 8, expert: 4}'` needs much less memory, and is a little slower.
output_dir: runs/qwen3_30b_a3b_128k
model:
  path: Qwen/Qwen3-30B-A3B-Thinking-2507
  kernels: torch  # Tensor-parallel ranks then hold whole experts, which takes less memory.
parallel:
  tensor: 4
  pipeline: 2
  virtual_pipeline: 4
  context: 4
  expert: 2
data:
  path: prompts.jsonl  # Supply your own file, with the columns `prompt` and `answer`.
  max_prompt_tokens: 49152
rewards: [math]
rollout:
  source: sglang
  urls: [http://server0:8000]  # launch/slurm_with_servers.sbatch replaces this list.
  max_staleness: 1
  max_new_tokens: 81920
  groups_per_step: 16
  episode_timeout: 14400  # The default of an hour could cut off the longest responses.
  filters: [mask_truncated, drop_zero_advantage]
server:
  weight_sync: collective
  timeout: 10800  # The default of 10 minutes is too short for the longest responses.
loss:
  clip_high: 0.28  # Clipping has an effect only if train.minibatches is above 1.
off_policy_correction:
  token_mask_eps_low: 0.2
  token_mask_eps_high: 0.28
  tis_ratio_type: token
optimizer:
  lr: 1.0e-6
  warmup_steps: 10
  offload: true
train:
  micro_batch_tokens: 131072
checkpoint:
  every: 10
