"""What a backend has: live tables, profiles and known faults."""
