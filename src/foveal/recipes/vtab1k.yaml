# The VTAB-1K protocol of VPT and GaPT, for one task. We have not run it at full scale.
# The folder holds train800.txt, val200.txt and test.txt. Choose the settings by the validation score:
#   foveal train vtab/dtd/ --config vtab1k --lr 0.25 --out runs/dtd-0.25
# Then train on all 1,000 images, and take that run's test score:
#   foveal train vtab/dtd/ --config vtab1k --lr 0.25 --input.train-on-val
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
