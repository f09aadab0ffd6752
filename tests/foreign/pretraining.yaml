PreTraining:
  seed: 7
  use_recompute: True
  batch_size:
    global_batch_size: 24
    local_batch_size: 6
    micro_batch_size: 2
  mix_precision:
    use_pure_fp16: True
    scale_loss: 512.0
  Model:
    num_layers: 4
  Distributed:
    dp_degree: 2
    sharding:
      sharding_degree: 2
      sharding_stage: 2
  Optimizer:
    weight_decay: 0.01
    lr: {decay_steps: 90, warmup_rate: 0.1, max_lr: 0.002, min_lr: 0.0005}
    grad_clip: 1.0
