from tests.shared.whole_device import (  # noqa: F401
    test_every_public_name_works_or_names_the_way_out,
)
