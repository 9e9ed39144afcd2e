from tests.shared.stranded import *  # noqa: F403
