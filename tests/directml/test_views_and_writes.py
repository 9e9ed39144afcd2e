from tests.shared.views_and_writes import *  # noqa: F403
