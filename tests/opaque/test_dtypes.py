from tests.shared.dtypes import *  # noqa: F403
