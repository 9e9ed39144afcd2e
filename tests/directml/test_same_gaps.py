from tests.shared.same_gaps import *  # noqa: F403
