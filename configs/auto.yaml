# The best new model for your text, your machine and your --time.
# Its size and its training are chosen on your machine.
auto: true
pretrain:
  sources:
    fineweb_edu: {weight: 0.9}
    notes: {weight: 0.1}  # --notes PATH
  time: 54m
sft:
  sources:
    oasst1: {weight: 0.7}
    dolly: {weight: 0.2}
    primer: {weight: 0.1}
  time: 6m
  epochs: 3
