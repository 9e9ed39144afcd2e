from tests.shared.safety import *  # noqa: F403
