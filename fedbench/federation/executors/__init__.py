"""Ways to run a round's local training."""
