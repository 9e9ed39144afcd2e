"""JSON objects as typed records. msgspec checks them, and a field's `description` words errors."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from opshim._base.errors import InputError

Record = TypeVar("Record")
_PLAIN = {str: "text", bool: "true or false", dict: "an object", list: "a list"}


def one_of(choices: tuple[str, ...], description: str) -> Meta:
    return Meta(pattern=rf"^({'|'.join(choices)})\Z", description=description)


@cache
def types_of(record: type) -> dict[str, Any]:
    return get_type_hints(record, include_extras=True)


def convert(
    data: Mapping[str, Any], record: type[Record], complain: Callable[[str, str], str]
) -> Record:
    """`data` as a `record`, without its nulls and unknown keys.

    `complain` words the error, from a key and what it should hold. The key may be absent.
    """
    types = types_of(record)  # type: ignore[arg-type]
    given = {key: value for key, value in data.items() if key in types and value is not None}
    try:
        return msgspec.convert(given, record)
    except ValueError:
        # msgspec's own message speaks of types and patterns, so find the key that it means.
        for key, kind in types.items():
            try:
                if key in given or not hasattr(record, key):
                    msgspec.convert(given.get(key), kind)
            except ValueError:
                raise InputError(complain(key, _description(kind))) from None
        raise


def _description(kind: Any) -> str:
    if get_origin(kind) is Annotated:
        return kind.__metadata__[-1].description
    return _PLAIN.get(kind) or _description(get_args(kind)[0])
