"""Rows packed into a prefix tree, and one file for each way to run a layer over that tree."""
