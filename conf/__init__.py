"""The shipped Hydra configs, installed as `fedbench.conf`."""
