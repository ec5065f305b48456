"""Hadoop's protobuf schemas, one per era. Converts bodies to JSON and back, and masks their secrets."""

from yarnsniff.schema.body import BodyType
from yarnsniff.schema.catalog import ERAS, MethodSchema, Schema, load_era, load_schema_file
from yarnsniff.schema.encoding import BodyError
from yarnsniff.schema.secrets import MASK

__all__ = ["ERAS", "MASK", "BodyError", "BodyType", "MethodSchema", "Schema", "load_era", "load_schema_file"]
