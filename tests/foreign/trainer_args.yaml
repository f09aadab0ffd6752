env:
  HOME: null
model_args:
  model_name_or_path: a-small-model
  sequence_parallel: 1
  model_config:
    use_recompute: true
    use_fp8_mlp: true
    moe_gate: top2
trainer_args:
  per_device_train_batch_size: 1
  gradient_accumulation_steps: 4
  max_steps: 14
  warmup_steps: 2
  learning_rate: 2e-3
  min_lr: 1e-3
  lr_scheduler: wsd:10
  decay_function: 1-sqrt
  bf16: True
  fp16_opt_level: "O2"
  tensor_parallel_degree: 2
  pipeline_parallel_degree: 2
