# BiXT on the Long Range Arena's retrieval (AAN). Not reproduced at full scale.
# Global batch: 32. Published: 82.46 ± 0.41% over 5 runs, and 82.34 ± 0.31% with --model transformer_lra.
# Departures:
# - No code is published. The embeddings and the head follow the Nyströmformer's, which is our reading, and the weight
#   decay and the clipping are ours.
# - Every byte has an embedding, where the paper's vocabulary is 128. A batch holds texts of similar lengths.
model: bixt_lra
epochs: 20
batch_size: 32
lr: 2.5e-5
optim: {name: lamb, warmup: 0.05}
input: {kind: text, balance: false}
text: {unit: bytes, length: 4000}
adapt: {fallback: false}
