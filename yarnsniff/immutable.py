"""Immutable records that are created by the million, sent between processes or kept on disk."""

import copyreg
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def immutable[Record](declaration: type[Record]) -> type[Record]:
    """Make `declaration` a hashable dataclass with slots, which is pickled as a call of its constructor.

    Only the type checker rejects an assignment: `frozen=True` makes the constructor three times slower.
    """
    record_type: Any = dataclass(declaration, slots=True, unsafe_hash=True)
    names = [each.name for each in fields(record_type)]
    if len(names) > 1:  # `attrgetter` otherwise returns no tuple
        get_values = attrgetter(*names)
        copyreg.pickle(record_type, lambda record: (record_type, get_values(record)))
    return record_type  # type: ignore[no-any-return]
