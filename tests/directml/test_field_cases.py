from tests.shared.field_cases import *  # noqa: F403
