from tests.shared.round_trip import *  # noqa: F403
