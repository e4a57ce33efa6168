# IA-DETR's second stage on COCO 2017, split 3 of 4. Not reproduced at full scale.
# The first is this with --epochs 30 --detect.pretrain --detect.backbone-share 0, whose schedule is our guess.
# Global batch: 16. Published: AP50 55.8 on seen classes and 27.3 on unseen ones, as the mean of the four splits.
# Departures:
# - Those in docs/methods/indirect.md. With them the scores are not comparable with the paper's.
# - The best epoch is chosen on val2017, which also gives the score.
model: iadetr_swin_s # Swin V2 Small. The authors' was pre-trained by masked-image modelling; --backbone takes a copy.
batch_size: 16
lr: 2.0e-4
optim:
  name: adamw # As in the authors' code. The paper says SGD.
  weight_decay: 0.05
  clip_norm: 0.1
  warmup: 0.01 # About 1,000 steps.
  drop_at: 0.786 # After epoch 11.
epochs: 14
unseen:
  [car, train, fire hydrant, bird, sheep, zebra, handbag, skis, baseball bat, tennis racket, fork, banana,
  broccoli, donut, potted plant, tv, keyboard, toaster, clock, hair drier]
detect:
  backbone_share: 0.143 # Two epochs.
  absent_share: 0.0
  absent: 0 # The paper never asks for a class that is not there.
  own_examples: true
  drop_hard: true
  tile: 0
adapt: {fallback: false}
