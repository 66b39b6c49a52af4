"""Reuse of earlier captures."""
