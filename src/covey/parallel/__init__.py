"""Several processes: every collective, and the engines that replicate or shard the weights."""
