# Later entries may override the choices of earlier ones, and the command line overrides them all.
defaults:
  - _self_
  - model: mgan_cnn
  - fl: fedavg
  - dataset: mnist_5k
  - defense: none
  - hardware: auto
  - logger: wandb
  - attack: mgan_ai
  - experiment: null

seed: 0
data_dir: ${oc.env:FEDBENCH_DATA,null}
cache_dir: ${oc.env:FEDBENCH_CACHE,null}  # null: the user's cache directory
objective: leakage  # what a hyperparameter search optimizes: leakage, or the name of a metric

hydra:
  job:
    name: fedbench
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: outputs/sweeps/${sweep_name:${hydra.overrides.task}}  # depends only on the overrides, so a repeated command resumes
    subdir: ${job_name:}
  output_subdir: null  # config.yaml and result.json hold the config, and are written atomically
  callbacks:
    job_registry:
      _target_: fedbench.sweeps.job_registry.JobRegistry
      sweep: ${hydra.sweep.dir}
      launch: ${now:%Y%m%d-%H%M%S-%f}
  job_logging:
    formatters:
      simple:
        format: "%(asctime)s %(message)s"
        datefmt: "%H:%M:%S"
    handlers:
      console:
        level: INFO
    loggers:
      fedbench:
        level: DEBUG
      httpx: {level: WARNING}  # the hub's client logs every request
      httpx2: {level: WARNING}
