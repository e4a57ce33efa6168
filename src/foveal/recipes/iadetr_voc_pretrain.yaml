# IA-DETR's first stage on Pascal VOC. We have not run it at full scale. The rate and its schedule are our guess.
#   foveal train VOCdevkit/ --config iadetr_voc_pretrain --out runs/stage1
model: iadetr_swin_s # Swin V2 Small. The authors' was pre-trained by masked-image modelling; --backbone takes a copy.
batch_size: 16
lr: 2.0e-4
optim:
  name: adamw # As in the authors' code. The paper says SGD.
  weight_decay: 0.05
  clip_norm: 0.1
  warmup: 0.033 # About 1,000 steps.
epochs: 30
unseen: [aeroplane, cat, cow, sheep]
input:
  train_on_val: true
arch:
  proposals: false
detect:
  pretrain: true
  backbone_share: 0.0
  absent: 0 # The paper never asks for a class that is not there.
  own_examples: true
  drop_hard: true
  tile: 0
