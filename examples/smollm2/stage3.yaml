# Each rank holds a share of the weights, the gradients and the optimizer's state, and takes a share of each batch.
sharding: {enable: true, stage: 3}
amp: {enable: true, dtype: bfloat16, level: o2}
fused_passes: {enable: true}
