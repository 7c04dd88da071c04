# 345.4M parameters, for six hours on 8 GPUs of 40 GB or more.
# Not yet run on any: `sweep --config node-8gpu` measures one.
devices: 8
tokenizer:
  vocab_size: 32000
  sample_bytes: 32000000
model:
  n_layers: 32
  d_model: 960
  n_heads: 15
  n_kv_heads: 5
  d_ff: 2560
  max_seq_len: 2048
  tie_embeddings: true
pretrain:
  sources:
    fineweb_edu: {}
  time: 5h30m
  batch_size: 256
  micro_batch_size: 8
  eval_tokens: 4194304
sft:
  sources:
    smoltalk: {weight: 0.9}
    oasst1: {weight: 0.1}
  time: 30m
  epochs: 1
  batch_size: 256
  micro_batch_size: 8
