# This recipe trains Qwen3-235B-A22B on 29 nodes, each with 8 GPUs of 80 GB. Thirteen nodes sample
# on SGLang in FP8, one step ahead of the trainer. The other 16 train in bfloat16, each as one
# pipeline stage with tensor parallelism 4 and data parallelism 2. They keep the optimizer's state
# in host memory. With a checkpoint's copy, each holds about 420 GB there, and needs up to twice as
# much to be sure of saving in the background. The trainer's steps have been simulated on a CPU, and
# have not run on GPUs.
#
#   SERVER=sglang SERVER_NODES=13 MODEL=Qwen/Qwen3-235B-A22B \
#     SERVER_MODEL=Qwen/Qwen3-235B-A22B-FP8 SERVER_OPTIONS="--ep-size 8" \
#     sbatch --nodes 29 --gpus-per-node 8 launch/slurm_with_servers.sbatch \
#     configs/qwen3_235b_a22b.yaml runs/qwen3_235b_a22b
#
# The servers must start from the FP8 model, whose weights the run then replaces. They keep their
# experts whole, because an eighth of an expert would cut through FP8 blocks. The weights are
# broadcast over NCCL, so SGLang must have the trainer's version of NCCL, and use neither pipeline
# parallelism nor --dp-size.
#
# The layout is the first that `plan --gpus 128 --gpu-memory 80` gives. This is the memory of each
# GPU of the first pipeline stage with the longest samples, as
# `train --dry-run --world-size 128` estimates it:
#   weights and gradients   12.5 GB
#   optimizer                0.0 GB
#   activations             50.8 GB
#   in all                  63.3 GB
# The estimate assumes that tokens are spread evenly over the experts. If they are not, or to fit
# longer responses, set `parallel.recompute: full`.
output_dir: runs/qwen3_235b_a22b
model:
  path: Qwen/Qwen3-235B-A22B
  kernels: torch  # Tensor-parallel ranks then hold whole experts, which takes less memory.
parallel:
  tensor: 4
  pipeline: 16
  expert: 2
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
server:
  weight_sync: collective
  quantization: fp8  # In bfloat16, the weights would leave a server little room for its cache.
  timeout: 1800  # A request may first have to wait for room in that cache.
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
  micro_batch_tokens: 8192
checkpoint:
  every: 20
