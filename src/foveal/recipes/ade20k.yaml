# BiXT with Semantic FPN on ADE20K (Hiller, Ehinger and Drummond, 2024). Not reproduced.
# The paper starts from a 13-layer ImageNet classifier: import one, and give it as --init. 127 epochs are its 80,000
# steps. It crops 512² from rescaled images; here the frame is 512², and zoom does the cropping.
model: bixt_ti_l64_d13_p16
task: segment
epochs: 127
batch_size: 32
image_size: 512
lr: 6.0e-5
optim: {name: adamw, weight_decay: 0.01}
augment: {flip: true}
segment: {head: fpn, width: 256, detail: false, overlap: 0, zoom: 2}
