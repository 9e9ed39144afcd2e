"""What a backend would do with each op, worked out from tables without running anything."""
