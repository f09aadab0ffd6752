# A moving average of the weights, which engine.ema_weights() puts in their place.
ema: {enable: true, decay: 0.999}
