from tests.shared.whole_device import *  # noqa: F403
