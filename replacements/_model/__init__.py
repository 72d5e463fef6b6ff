"""Looking into a model, and running it with our head in place of its own."""
