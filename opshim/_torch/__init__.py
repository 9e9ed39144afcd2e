"""Everything that leans on torch's private API, so that a torch release changes one place."""
