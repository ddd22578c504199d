"""Dataset readers, and the partitioning of their samples among clients."""
