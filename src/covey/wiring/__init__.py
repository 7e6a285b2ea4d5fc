"""From a whole config to each group of parts, for build.py."""
