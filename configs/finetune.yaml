# Teach an open chat model your own chats: fit --stage sft --config finetune --chat my.jsonl
auto: true  # the passes, the batch and the validations suit the amount of data and the budget
init: HuggingFaceTB/SmolLM2-135M-Instruct
pretrain:
  sources: {}  # --text PATH continues pretraining first
  epochs: 1
sft:
  sources: {}  # --chat PATH
