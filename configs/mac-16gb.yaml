# 31.5M parameters, for a day on a Mac with 16 GB.
# Not yet run on one: `sweep --config mac-16gb` measures yours.
tokenizer:
  vocab_size: 16000
model:
  n_layers: 10
  d_model: 448
  n_heads: 7
  d_ff: 1216
  max_seq_len: 1024
  tie_embeddings: true
pretrain:
  sources:
    fineweb_edu: {weight: 0.8}
    wikitext: {weight: 0.2}
  time: 22h
  batch_size: 32
  micro_batch_size: 4  # MPS keeps each head's whole attention matrix for the backward pass
sft:
  sources:
    oasst1: {weight: 0.7}
    dolly: {weight: 0.2}
    primer: {weight: 0.1}
  time: 2h
  epochs: 2
  batch_size: 32
  micro_batch_size: 4
