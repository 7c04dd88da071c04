# The most accurate model for one narrow job, from a table of rows.
# fit --stage sft --config task --chat table.csv
auto: true
init: HuggingFaceTB/SmolLM2-135M-Instruct
pretrain:
  sources: {}
  epochs: 1
sft:
  sources: {}  # --chat PATH
  task: true
  time: 5m
