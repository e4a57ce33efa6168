# BiXT on the Long Range Arena's retrieval (Hiller, Ehinger and Drummond, 2024). Not reproduced.
# The paper has 82.5%, and 82.3% with --model transformer_lra.
model: bixt_lra
epochs: 20
batch_size: 32
lr: 2.5e-5
optim: {name: lamb, warmup: 0.05}
input: {kind: text, balance: false}
text: {unit: bytes, length: 4000}
