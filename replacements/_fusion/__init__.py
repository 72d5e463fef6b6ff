"""Compiled layers for the training, old-policy and reference passes."""
