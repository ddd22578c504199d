# One GPU if available, otherwise the CPU. A sweep's jobs run sequentially.
_target_: fedbench._internal.hardware.Hardware
device: auto
threads: null  # null: torch's default, divided among concurrent jobs and processes
precision: float32  # or bfloat16: clients train under autocast, which changes results
compile: false  # true: clients train through torch.compile, which adds compilation time
processes: 1  # per node, over which one federation's clients are sharded. GPUs are assigned round-robin
nodes: 1  # more than one needs hardware=slurm, srun or torchrun
checkpoint_seconds: 30.0  # the minimum interval between checkpoints
