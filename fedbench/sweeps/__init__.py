"""Many jobs: running each once, and reporting on them all."""
