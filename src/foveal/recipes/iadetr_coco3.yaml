# IA-DETR's two stages on COCO 2017, split 3 of 4. We have not run it at full scale.
#   foveal train coco/ --config iadetr_coco3 --out runs/stage1 --epochs 30 --detect.pretrain --detect.backbone-share 0
#   foveal train coco/ --config iadetr_coco3 --init runs/stage1
# Published AP50, seen / unseen, as the mean of the splits: 55.8 / 27.3. The authors' examples come from CoAE's list.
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
