"""Is it learning? Findings, pages and figures, made from run folders alone."""
