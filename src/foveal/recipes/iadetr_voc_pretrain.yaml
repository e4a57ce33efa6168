# IA-DETR's first stage on Pascal VOC. Not reproduced at full scale.
# Global batch: 16. Published: no figure for this stage alone; see iadetr_voc.
# Departures: the batch, the rate and its schedule are our guess. The model's own are in docs/methods/indirect.md.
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
adapt: {fallback: false}
