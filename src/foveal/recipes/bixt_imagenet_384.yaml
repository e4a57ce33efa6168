# BiXT's fine-tuning at 384², from a model trained at 224². We have not run it at full scale.
#   foveal train imagenet/ --config bixt_imagenet_384 --init runs/imagenet --out runs/imagenet-384
epochs: 30
image_size: 384
batch_size: 512
lr: 2.5e-5
arch:
  drop_path_rate: 0.05 # As in the authors' scripts. The paper says 0.2.
# But for the warm-up and the accumulation, we take the rest from the recipe at 224².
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
