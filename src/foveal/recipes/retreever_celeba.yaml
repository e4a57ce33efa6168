# ReTreever completing CelebA's aligned faces at 32², as in the authors' code. Not reproduced at full scale.
# Global batch: 16. Published: log-likelihood 3.52 ± 0.01, second-hand; with --model cross_attention 3.88, and
# perceiver_io 3.20 ± 0.01.
# Departures:
# - The model's own are in docs/methods/tree.md. Empty nodes took weight in the code that presumably gave those figures.
# - The head's last map starts at zero, and the test pixels are our own random draw.
task: complete
model: retreever
epochs: 200
image_size: 32
batch_size: 16
lr: 5.0e-4
input: {channels: 3, train_on_val: true}
complete: {paper: true, pixels: 196, least_std: 0, leaves: rows}
optim: {name: adamw, weight_decay: 0, clip_norm: 0, warmup: 0, min_lr: 0}
policy: {policy_weight: 1, full_weight: 1, entropy_weight: 0.01, baseline: none}
adapt: {fallback: false}
