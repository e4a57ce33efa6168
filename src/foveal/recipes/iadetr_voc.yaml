# IA-DETR's second stage on VOC 2007 and 2012, scored on 2007's test split. Not reproduced at full scale.
# Global batch: 16. Published: AP50 73.6 on seen classes and 81.0 on unseen ones; 77.8 and 79.6 with a ResNet-50
# (--model iadetr_r50 in both stages). The paper's study of architectures has 82.94 and 65.13, and does not say why.
# Departures: those in docs/methods/indirect.md. With them the scores are not comparable with the paper's.
model: iadetr_swin_s # Swin V2 Small. The authors' was pre-trained by masked-image modelling; --backbone takes a copy.
batch_size: 16
lr: 2.0e-4
optim:
  name: adamw # As in the authors' code. The paper says SGD.
  weight_decay: 0.05
  clip_norm: 0.1
  warmup: 0.07 # About 1,000 steps.
  drop_at: 0.786 # After epoch 11.
epochs: 14
unseen: [aeroplane, cat, cow, sheep]
input:
  train_on_val: true
arch:
  proposals: true
detect:
  backbone_share: 0.143 # Two epochs.
  absent_share: 0.0
  absent: 0 # The paper never asks for a class that is not there.
  own_examples: true
  drop_hard: true
  tile: 0
adapt: {fallback: false}
