# Two ranks split the matrices, and both take the whole batch.
mesh: {mp: 2}
amp: {enable: true, dtype: bfloat16, level: o2}
fused_passes: {enable: true}
