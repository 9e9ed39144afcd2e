from tests.shared.round_trip import *  # noqa: F403

# Torch itself crashes when it makes a negative view of a tensor that has no storage.
del test_the_negative_bit_is_read_and_written  # noqa: F821
