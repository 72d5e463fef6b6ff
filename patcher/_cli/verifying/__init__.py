"""The parts of `verify`. Only `trial`, and what it imports, needs torch: it runs in a process of its own."""
