"""What this machine has, and what to install. Each look is taken in a process of its own."""
