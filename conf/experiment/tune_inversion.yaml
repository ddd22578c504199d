# @package _global_
# Optuna tunes Inverting Gradients on one seed's victims. Needs the `search` extra.
# Validate the best trial on other seeds.
defaults:
  - override /attack: inverting_gradients
  - override /model: lenet
  - override /hydra/sweeper: optuna

objective: psnr
fl:
  clients: 3
attack:
  steps: 300
hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 2  # trials per batch
    sampler:
      seed: 0  # so that the same command proposes the same trials, and resumes
    params:
      attack.lr: tag(log, interval(0.003, 1.0))
      attack.tv: tag(log, interval(0.0001, 1.0))
