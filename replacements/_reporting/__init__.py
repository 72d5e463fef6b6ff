"""What a user is told while training."""
