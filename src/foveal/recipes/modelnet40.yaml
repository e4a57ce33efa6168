# The plain BiXT on ModelNet40, with PointMLP's defaults, which the paper mostly follows. Not reproduced at full scale.
# Global batch: 32. Published: 89.6% overall accuracy, second-hand. The variants --model bixt_points_grouped and
# bixt_points_hierarchical add up to 3.9 points.
# Departures:
# - No code is published. The scaling of coordinates, the warm-up, the clipping, the label smoothing and the
#   augmentation are ours.
# - Points are sampled from the meshes by area. The last epoch's model is scored.
model: bixt_points
task: classify
epochs: 300
batch_size: 32
lr: 0.1
optim: {name: sgd, weight_decay: 2.0e-4}
input: {kind: clouds, balance: false, train_on_val: true}
cloud: {points: 1024, mesh_points: 1024, normals: false}
adapt: {fallback: false}
