"""From a graph to a file, and back."""
