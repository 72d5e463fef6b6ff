"""The probe harness, and one file for each question that we ask of a model."""
