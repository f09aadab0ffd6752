compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  gradient_accumulation_steps: 3
  gradient_clipping: 0.5
  offload_optimizer_device: cpu
  offload_param_device: none
  zero3_init_flag: false
  zero_stage: 2
downcast_bf16: 'no'
fsdp_config: {}
mixed_precision: bf16
num_machines: 2
num_processes: 8
