"""The trainers that users call, and the wiring from a config to the loop's parts."""
