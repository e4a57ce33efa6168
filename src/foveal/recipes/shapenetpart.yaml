# BiXT with grouping and PointMLP's decoder on ShapeNetPart (Hiller, Ehinger and Drummond, 2024). Not reproduced.
# The paper has 84.7 over categories and 86.0 over shapes; with --model bixt_points, 83.5 and 85.2. It gives the depth
# and the neighbours. The rest is our choice, and the model is not told a shape's category.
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
