architecture: YOLOv3
epoch: 6
amp: true
amp_level: O2
master_grad: true
use_ema: true
TrainReader:
  batch_size: 8
LearningRate:
  base_lr: 0.4
  schedulers:
  - name: PiecewiseDecay
    gamma: 0.5
    milestones: [3, 5]
  - name: LinearWarmup
    start_factor: 0.5
    steps: 4
OptimizerBuilder:
  clip_grad_by_value: 2
  optimizer:
    type: Momentum
    momentum: 0.8
  regularizer:
    type: L2
    factor: 0.25
