"""What `covey check` and the benchmarks measure."""
