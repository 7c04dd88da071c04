# 124.6M parameters, for a day on a GPU with 24 GB.
# Not yet run on one: `sweep --config gpu-24gb` measures yours.
tokenizer:
  vocab_size: 32000
  sample_bytes: 32000000
model:
  n_layers: 30
  d_model: 576
  n_heads: 9
  n_kv_heads: 3
  d_ff: 1536
  max_seq_len: 2048
  tie_embeddings: true
pretrain:
  sources:
    fineweb_edu: {}
  time: 22h
  batch_size: 128
  micro_batch_size: 8
  eval_tokens: 1048576
sft:
  sources:
    smoltalk: {weight: 0.9}
    oasst1: {weight: 0.1}
  time: 2h
  epochs: 1
  batch_size: 64
  micro_batch_size: 8
