# De-focus Mamba-Large's first stage, on ImageNet-21k at 192². Not reproduced at full scale.
# Global batch: 1,024. Published: no figure for this stage alone; see defocus_imagenet_384.
# Departures:
# - The batch is that of the smaller models, since we could not confirm this one's. The rates follow it by their rule.
# - No average of the weights is kept.
# - A few images of each class are held out, to choose the best epoch.
model: defocus_mamba_large_21k # Its drop path rate stays at 0.4.
epochs: 90
image_size: 192
batch_size: 1024
lr: 2.5e-4 # 1.25e-4 × batch / 512.
optim:
  name: adamw
  weight_decay: 0.05
  clip_norm: 10
  accumulate: 16 # 64 images at a time.
  warmup: 0.0556 # 5 epochs of 90.
  warmup_lr: 1.0e-6
  min_lr: 1.0e-5
  smoothing: 0.1
input:
  fit: crop
  channels: 3
  normalise: imagenet
  balance: false
  val_fraction: 0.005
augment:
  crop: true
  flip: true
  jitter: 0.0
  shrink: 0.0
  mixup: 0.8
  mix_share: 0.5
adapt: {fallback: false}
