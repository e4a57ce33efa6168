# The FGVC protocol of VPT and GaPT, which LSPT is taken to share. We have not run it at full scale.
#   foveal train CUB_200_2011/ --config fgvc
# The folder holds train.json, val.json and test.json. The rate and GaPT's --arch.gate_init are chosen for each set:
# these are GaPT's for MAE on CUB. VPT-deep takes --arch.num_prompts 10, and VPT scales its rate by batch / 256.
# --model finetune needs a far lower --lr.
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
