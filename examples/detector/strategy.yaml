# Batch norm takes the statistics of all ranks, and the average of the weights is PaddleDetection's own kind.
sync_batch_norm: true
ema: {enable: true, decay: 0.9, decay_type: threshold}
sharding: {enable: true, stage: 1}
fused_passes: {enable: true}
