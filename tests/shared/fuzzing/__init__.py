"""A seeded differential fuzzer of whole programs. `python -m tests.shared.fuzzing` runs it."""
