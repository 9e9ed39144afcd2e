from tests.shared.nan import *  # noqa: F403
