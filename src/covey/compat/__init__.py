"""What scripts written for TRL and transformers expect to find. The loop knows nothing of it."""
