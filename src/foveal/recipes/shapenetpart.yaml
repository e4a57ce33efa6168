# BiXT with grouping and PointMLP's decoder on ShapeNetPart. Not reproduced at full scale.
# Global batch: 32. Published: mIoU 84.7 over categories and 86.0 over shapes; with --model bixt_points, 83.5 and 85.2.
# Departures:
# - No code is published. The depth and the neighbours are the paper's. The wiring and every other setting, the batch
#   included, are ours.
# - The model is not told a shape's category.
model: bixt_points_hierarchical
task: segment
epochs: 300
batch_size: 32
lr: 1.0e-3
arch: {neighbours: 32}
optim: {name: adamw}
input: {kind: clouds}
cloud: {points: 2048}
segment: {overlap: 0}
adapt: {fallback: false}
