# De-focus Mamba-Large's fine-tuning on ImageNet-1k at 384², from the 21k stage as --init. Not reproduced at full scale.
# Global batch: 1,024. Published: 85.9% top-1.
# Departures:
# - The batch is that of the smaller models, since we could not confirm this one's. The rates follow it by their rule.
# - The authors start from averaged weights, and keep the 1,000 classes' rows of both heads. Here the heads start anew.
# - The best epoch is chosen on ImageNet's validation images, which also give the score.
epochs: 20
image_size: 384 # From 192, the transfer rule gives the authors' delta_scale 2 and rope_scale 4.
batch_size: 1024
lr: 4.0e-5 # 2e-5 × batch / 512.
arch:
  drop_path_start: 0.1
  drop_path_rate: 0.7
optim:
  name: adamw
  weight_decay: 0.05
  clip_norm: 10
  accumulate: 64 # 16 images at a time.
  warmup: 0.1 # 2 epochs of 20.
  warmup_lr: 1.0e-6
  min_lr: 1.0e-5
  smoothing: 0.1
input:
  fit: crop
  channels: 3
  normalise: imagenet
  balance: false
augment:
  crop: true
  flip: true
  jitter: 0.0
  shrink: 0.0
  mixup: 0.8
  mix_share: 0.5
adapt: {fallback: false}
