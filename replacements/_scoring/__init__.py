"""Scores a request in three stages: `features` decides, `schedule` plans the model calls, `execute` makes them."""
