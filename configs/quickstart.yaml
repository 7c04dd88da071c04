# Minutes on any laptop, with no download and no file: Python's own documentation, then the primer.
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
  steps: 300
  batch_size: 16
  max_repeats: 20  # the primer is meant to be learned by heart,
export:
  checkpoint: last  # so the validation loss is no guide
