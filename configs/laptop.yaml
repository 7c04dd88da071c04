# 21.5M parameters, for a night on a laptop's GPU.
# Give --time or --steps for another budget.
tokenizer:
  vocab_size: 16000
model:
  n_layers: 8
  d_model: 384
  n_heads: 6
  d_ff: 1152
  max_seq_len: 512
  tie_embeddings: true
pretrain:
  sources:
    fineweb_edu: {weight: 0.7}
    wikitext: {weight: 0.2}
    notes: {weight: 0.1}  # --notes PATH
  time: 7h
  batch_size: 32
sft:
  sources:
    oasst1: {weight: 0.7}
    dolly: {weight: 0.2}
    primer: {weight: 0.1}
  time: 1h
  epochs: 2
  batch_size: 32
