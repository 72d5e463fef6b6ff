"""Running only real tokens, and each distinct run of them once."""
