# Tree Cross Attention on UCI's "Localization Data for Person Activity". Not reproduced at full scale.
# Global batch: 64. Published: 88.9 ± 0.4%, second-hand.
# Departures:
# - The paper's settings for this task are unpublished, so these are those of its other tasks. The batch, the length
#   and the clipping are ours.
# - The spans and their split are the usual protocol, which lets test spans overlap training ones.
# - The model's own are in docs/methods/tree.md.
model: transformer
task: segment
epochs: 200
batch_size: 64
lr: 5.0e-4
arch: {tokenizer: linear, position: true, depth: 6, refine: false, queries: time}
optim: {name: adamw, weight_decay: 0, warmup: 0, min_lr: 0}
input: {kind: series}
series: {span: 50, random_spans: true, fill: zero, normalise: none}
segment: {head: tree, overlap: 0}
policy: {policy_weight: 1, full_weight: 1, baseline: none}
adapt: {fallback: false}
