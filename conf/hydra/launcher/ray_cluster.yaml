# One Ray task per run: on the cluster at RAY_ADDRESS, or else on a Ray instance started here.
defaults:
  - ray

ray:
  init:
    include_dashboard: false
    logging_level: warning
    object_store_memory: null  # a running cluster rejects the launcher's default value
    runtime_env:  # otherwise a task with no assigned GPU sees all GPUs, and uses the first
      env_vars: {RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO: "1"}
  remote:
    num_cpus: 1
    num_gpus: 0  # CPU only; 0.25 puts four runs on each GPU
