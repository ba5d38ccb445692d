# One SLURM job per run. A job that reaches its time limit is requeued, and resumes.
defaults:
  - submitit_slurm

timeout_min: 60
max_num_timeout: 20
cpus_per_task: 4
mem_gb: 8
gpus_per_node: null  # set it to `devices` for GPUs
nodes: ${num_nodes}
tasks_per_node: 1    # reglab starts the ranks on each node itself
