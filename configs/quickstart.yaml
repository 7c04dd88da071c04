# A demo that takes minutes on any laptop, and needs no download.
# It reads Python's own documentation, then the primer.
tokenizer:
  vocab_size: 4096
  sample_bytes: 4000000
model:
  n_layers: 2
  d_model: 192
  n_heads: 3
  d_ff: 512
  max_seq_len: 512
  tie_embeddings: false
pretrain:
  sources:
    stdlib: {}
  steps: 200
  batch_size: 8
  eval_tokens: 32768
sft:
  sources:
    primer: {}
  batch_size: 16
# The demo learns the primer by heart. Your own chats get none of these settings.
with_primer:
  sft: {steps: 300, epochs: null, max_repeats: 20, replay: 0}
  export: {checkpoint: last}
