# BiXT on the Long Range Arena's ListOps. Not reproduced at full scale.
# Global batch: 32. Published: 39.42 ± 0.24% over 5 runs, and 39.10 ± 0.57% with --model transformer_lra.
# Departures:
# - No code is published. The embeddings and the head follow the Nyströmformer's, which is our reading, and the weight
#   decay and the clipping are ours.
# - A batch holds texts of similar lengths.
# - `foveal listops DIR` draws new trees by the Arena's rules, if you lack its files.
model: bixt_lra
epochs: 40
batch_size: 32
lr: 2.5e-4
arch: {drop_path_rate: 0.02}
optim: {name: lamb, warmup: 0.025}
input: {kind: text, balance: false}
text: {unit: symbols, length: 2048}
adapt: {fallback: false}
