from tests.shared.extremes import *  # noqa: F403
