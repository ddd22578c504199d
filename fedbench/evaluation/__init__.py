"""Ground truth, evaluators, metrics and verdicts. Only this package compares findings with the ground truth."""
