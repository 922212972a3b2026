"""What the `model` study needs beyond its cells: running a step, profiling it, and swapping its calls."""
