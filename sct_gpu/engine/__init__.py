"""Passes over the counts: a map over row chunks, then an addition or a write."""
