Global:
  epochs: 6
  update_freq: 3
AMP:
  use_amp: True
  level: O2
  scale_loss: 128.0
  use_dynamic_loss_scaling: True
  use_promote: False
Arch:
  name: ResNet18
  use_sync_bn: True
Optimizer:
  name: Momentum
  momentum: 0.8
  lr:
    name: Cosine
    learning_rate: 0.4
    eta_min: 0.2
    warmup_epoch: 2
  regularizer:
    name: L2
    coeff: 0.25
DataLoader:
  Train:
    sampler:
      batch_size: 8
