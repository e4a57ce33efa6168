# The plain BiXT on ModelNet40 (Hiller, Ehinger and Drummond, 2024), for which 89.6% is quoted. Not reproduced.
# The paper follows PointMLP's training, whose defaults these are. Its variants are --model bixt_points_grouped and
# bixt_points_hierarchical.
model: bixt_points
task: classify
epochs: 300
batch_size: 32
lr: 0.1
optim: {name: sgd, weight_decay: 2.0e-4}
input: {kind: clouds, balance: false}
cloud: {points: 1024, mesh_points: 1024, normals: false}
