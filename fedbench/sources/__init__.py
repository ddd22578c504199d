"""Where observations come from: a simulation, a capture or a deployed model."""
