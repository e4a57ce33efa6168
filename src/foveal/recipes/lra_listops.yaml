# BiXT on the Long Range Arena's ListOps (Hiller, Ehinger and Drummond, 2024). Not reproduced at full length.
# The paper has 39.4%, and 39.1% with --model transformer_lra. `foveal listops DIR` generates the data.
model: bixt_lra
epochs: 40
batch_size: 32
lr: 2.5e-4
arch: {drop_path_rate: 0.02}
optim: {name: lamb, warmup: 0.025}
input: {kind: text, balance: false}
text: {unit: symbols, length: 2048}
