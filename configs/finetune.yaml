# Teach an open chat model (SmolLM2-135M-Instruct) your own chats.
# fit --stage sft --config finetune --chat my.jsonl
auto: true  # little data gets more passes than those below, and little time gets smaller batches and validations
init: HuggingFaceTB/SmolLM2-135M-Instruct
pretrain:
  sources: {}  # --text PATH continues pretraining first
  epochs: 1
  batch_size: 4
  eval_tokens: 8192
sft:
  sources: {}  # --chat PATH
  epochs: 2
  batch_size: 8
  eval_tokens: 8192
