# BiXT with Semantic FPN on ADE20K, from a 13-layer ImageNet classifier as --init. Not reproduced at full scale.
# Global batch: 32. Published: mIoU 42.4 and 43.2, second-hand and for variants that we could not identify.
# Departures:
# - No code is published. The pyramid's levels, the warm-up, the cosine, the clipping and the jitter are ours.
# - The paper crops 512² from rescaled images. Here the frame is 512², zoom does the cropping, and an image is scored
#   in one pass at that size.
# - The loss is taken at 4,096 random pixels of each image.
# - The best epoch is chosen on the validation images, which also give the score.
model: bixt_ti_l64_d13_p16
task: segment
epochs: 127 # The paper's 80,000 steps.
batch_size: 32
image_size: 512
lr: 6.0e-5
optim: {name: adamw, weight_decay: 0.01}
augment: {flip: true}
segment: {head: fpn, width: 256, detail: false, overlap: 0, zoom: 2}
adapt: {fallback: false}
