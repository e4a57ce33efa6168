# ReTreever completing EMNIST's balanced set, trained on its digits, as in the authors' code.
# Not reproduced at full scale.
# Global batch: 100. Published: log-likelihood 1.30, second-hand and presumably on the digits; with
# --model cross_attention 1.41, and perceiver_io 1.25.
# Departures:
# - The model's own are in docs/methods/tree.md. Empty nodes took weight in the code that presumably gave those figures.
# - The head's last map starts at zero, and the test pixels are our own random draw.
task: complete
model: retreever
epochs: 200
image_size: 28
batch_size: 100
lr: 5.0e-4
unseen: 10-46 # The letters.
input: {train_on_val: true}
complete: {paper: true, pixels: 196, least_std: 0.05, leaves: columns}
optim: {name: adamw, weight_decay: 0, clip_norm: 0, warmup: 0, min_lr: 0}
policy: {policy_weight: 1, full_weight: 1, entropy_weight: 0.01, baseline: none}
adapt: {fallback: false}
