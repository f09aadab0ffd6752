# Quantization-aware training: every linear and convolution sees its weight and its input rounded to 8 bits.
# engine.save(path, training=False) then stores those weights as int8 with their scales.
qat:
  enable: true
  weight_bits: 8
  activation_bits: 8
  channel_wise_abs_max: true   # a scale for each output feature; false gives one for the tensor
  # not_quant_pattern: ['blocks\.0\.']   # layers to leave in float
