# The protocol of VPT and GaPT for one task of VTAB-1K. Not reproduced at full scale.
# Global batch: 128. Published, on MAE ViT-B/16 with --model gapt: 49.22% over the 19 tasks; by group, 47.61% natural,
# 76.86% specialized and 36.80% structured. We could confirm no figure of LSPT's.
# Departures:
# - The papers tune the rate and the prompts for each task, and these are a start. Choose them by the validation score,
#   and then train on all 1,000 images with --input.train-on-val.
# - LSPT's wiring is our reconstruction.
# - It reads the extracted images and lists, where VPT reads TensorFlow Datasets.
model: lspt
backbone: facebook/vit-mae-base
epochs: 100
image_size: 224
batch_size: 128
lr: 0.25
arch:
  num_prompts: 10
adapt:
  paper: true
optim:
  name: sgd
  weight_decay: 0.0
  clip_norm: 0.0
  warmup: 0.1
  warmup_lr: 0.0
  min_lr: 0.0
  smoothing: 0.0
input:
  fit: stretch
  normalise: imagenet
  balance: false
augment: # None.
  jitter: 0.0
  shrink: 0.0
