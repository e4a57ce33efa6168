# De-focus Mamba-Base on ImageNet-1k, as in the authors' config. Not reproduced at full scale.
# Global batch: 1,024. Published: 82.0% top-1; with --model defocus_mamba_small 80.3%, defocus_vit_base 81.5% and
# defocus_retnet_base 81.7%. The last two are our reconstructions, and their configs are unpublished.
# Departures:
# - No average of the weights is kept. The authors keep one, and do not say which weights gave their figures.
# - The drop path rate moves with every step, and not with every epoch.
# - RandAugment's other settings, and the three repeats, are DeiT's.
# - The best epoch is chosen on ImageNet's validation images, which also give the score.
model: defocus_mamba_base
epochs: 300
image_size: 224
batch_size: 1024
lr: 1.0e-3 # The code multiplies every rate by batch / 512. The paper says 5e-4.
arch:
  drop_path_start: 0.1
  drop_path_rate: 0.75 # As in the config. The paper says 0.7.
optim:
  name: adamw
  weight_decay: 0.05
  clip_norm: 10
  accumulate: 8 # 128 images at a time.
  warmup: 0.0667 # 20 epochs of 300.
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
  rand_augment: 9
  erase: 0.25
  repeat: 3
  mixup: 0.8
  cutmix: 1.0
adapt: {fallback: false}
