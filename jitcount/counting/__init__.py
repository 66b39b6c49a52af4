"""From a graph and settings to counts by module."""
