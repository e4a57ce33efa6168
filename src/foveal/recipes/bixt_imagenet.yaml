# BiXT-Ti/16 on ImageNet-1k, as in the authors' training scripts. Not reproduced at full scale.
# Global batch: 1,024. Published: 80.10% top-1; with --model bixt_ti_l64_p16s8 81.88%, and bixt_ti_l64_p16s4 82.70%.
# Departures:
# - The best epoch is chosen on ImageNet's validation images, which also give the score.
# - Colour jitter changes saturation, contrast and brightness in one fixed order.
model: bixt_ti_l64_p16
epochs: 800
image_size: 224
batch_size: 1024
lr: 2.5e-3
# The authors train in fp16. `precision` is left to the hardware, so that the recipe runs anywhere.
arch:
  drop_path_rate: 0.0 # As in the scripts. The paper says 0.1.
optim:
  name: lamb
  weight_decay: 0.05
  clip_norm: 1.0
  accumulate: 8 # 128 images at a time.
  warmup: 0.00625 # 5 epochs of 800.
  warmup_lr: 1.0e-6
  min_lr: 1.0e-5
  loss: bce
  smoothing: 0.0
input:
  fit: crop
  channels: 3
  normalise: imagenet
  balance: false
augment:
  crop: true
  flip: true
  three_augment: true
  jitter: 0.3
  shrink: 0.0
  mixup: 0.8
  cutmix: 1.0
adapt: {fallback: false}
