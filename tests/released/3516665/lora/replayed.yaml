output_dir: run
model: {path: model, lora: {rank: 2, alpha: 5}}
rollout: {source: file, path: run/rollouts, groups_per_step: 2, temperature: 0.8}
optimizer: {lr: 3.0e-3, eps: 1.0e-2, betas: [0.8, 0.9], weight_decay: 0.1}
train: {steps: 5}
