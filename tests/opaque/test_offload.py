from tests.shared.offload import *  # noqa: F403
