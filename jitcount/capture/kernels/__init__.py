"""Seeing each kernel, and where it belongs."""
