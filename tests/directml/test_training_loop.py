from tests.shared.training_loop import *  # noqa: F403
