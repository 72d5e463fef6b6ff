"""Shares out the rows of a pass among the ranks, by their cost."""
