# BiXT's fine-tuning at 384², from a model trained at 224², which --init names. Not reproduced at full scale.
# Global batch: 512. Published: 81.85% top-1 for Ti/16, 82.77% for Ti/8 and 83.15% for Ti/4.
# Departures: those of bixt_imagenet, whose settings we also take wherever the fine-tuning's are not stated.
epochs: 30
image_size: 384
batch_size: 512
lr: 2.5e-5
arch:
  drop_path_rate: 0.05 # As in the authors' scripts. The paper says 0.2.
optim:
  name: lamb
  weight_decay: 0.05
  clip_norm: 1.0
  accumulate: 16 # 32 images at a time.
  warmup: 0.0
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
