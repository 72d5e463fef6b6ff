"""One forward call of the model: what it is fed, and how its outputs become scores."""
