Global:
  epoch_num: 4
  use_amp: true
  amp_custom_black_list: [softmax]
Architecture:
  algorithm: CRNN
Optimizer:
  name: Adam
  clip_norm: 5
  lr:
    name: Cosine
    learning_rate: 0.4
    warmup_epoch: 1
  regularizer:
    name: L1
    factor: 0.25
Train:
  loader:
    batch_size_per_card: 8
