# GaPT's protocol for the five FGVC sets, which LSPT is taken to share. Not reproduced at full scale.
# Global batch: 64. Published, on MAE ViT-B/16 with --model gapt: 70.56% on CUB, and 73.39% over the five sets.
# VPT-deep has 68.33% and 72.02%, and VPT-shallow 42.15% and 57.84%. We could confirm no figure of LSPT's.
# GaPT's --lr and --arch.gate_init: CUB 0.1, 5; Flowers 0.1, 15; Cars 0.25, 5; Dogs 0.5, 15; NABirds 0.5, 5.
# VPT-deep takes --arch.num_prompts 10, and VPT scales its rate by batch / 256. --model finetune needs a far lower --lr.
# Departures:
# - LSPT's wiring is our reconstruction.
# - The epoch with the best validation score is kept.
model: lspt
backbone: facebook/vit-mae-base
epochs: 100
image_size: 224
batch_size: 64
lr: 0.1
arch:
  num_prompts: 100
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
  fit: crop # The short side to 256, then the central 224.
  normalise: imagenet
  balance: false
augment:
  offset_crop: true
  flip: true
  jitter: 0.0
  shrink: 0.0
