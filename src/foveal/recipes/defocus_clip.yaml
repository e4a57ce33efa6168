# De-focus Mamba-Base as CLIP's image tower, which the paper trains on LAION-400M. Not reproduced at full scale.
# Global batch: 32,768. Published: no figure that we could confirm. The authors call it comparable to non-causal CLIP.
# Departures:
# - No code is published. The length, the optimiser, the rate, the batch, the decay and the patches are the paper's.
#   The warm-up, the clipping and the augmentation are ours, and the drop path is that of the ImageNet model.
# - The text encoder is pretrained and frozen, where CLIP trains one from scratch.
# - There is no auxiliary loss. We could not confirm whether the authors used one.
# - The score is recall on held-out pairs, and not ImageNet's zero-shot accuracy. `foveal eval` scores COCO's captions.
task: match
model: defocus_mamba_base
epochs: 32
image_size: 224
batch_size: 32768 # It cannot be accumulated, since every other image of the batch is a negative.
lr: 5.0e-4
arch:
  patch_size: 32
  aux_loss: none
match:
  dim: 512
optim:
  name: adamw
  weight_decay: 0.1
  checkpointing: true
  warmup: 0.005 # About 2,000 steps.
  min_lr: 0.0
input:
  fit: crop
  channels: 3
  normalise: imagenet
augment:
  offset_crop: true
  jitter: 0.0
  shrink: 0.0
adapt: {fallback: false}
