"""Arrow rows as plain Python records."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson
import pyarrow as pa

from vlmpack.sources.containers.table_rows import distinct


class RowConverter:
    """Gives class labels their names and parses JSON columns, as the `datasets` metadata says."""

    def __init__(self, schema: pa.Schema) -> None:
        self._labels: dict[str, list[str]] = {}
        self._json: dict[str, Any] = {}
        with suppress(KeyError, TypeError, AttributeError, ValueError):
            features = orjson.loads(schema.metadata[b"huggingface"])["info"]["features"]
            for name, feature in features.items():
                if name not in schema.names:
                    continue
                if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
                    self._labels[name] = list(feature["names"])
                elif b'"_type":"Json"' in orjson.dumps(feature):
                    self._json[name] = feature
        self._names = distinct(schema.names) if len({*schema.names}) < len(schema) else None
        self._as_text = [
            position
            for position, column in enumerate(schema)
            if pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type)
        ]
        self._short_floats = [i for i, column in enumerate(schema) if column.type == pa.float32()]

    def rows(self, batch: pa.RecordBatch | pa.Table) -> list[dict[str, Any]]:
        for position in self._as_text:
            with suppress(pa.ArrowException):
                text = batch.column(position).cast(pa.string())
                batch = batch.set_column(position, batch.schema.names[position], text)
        for position in self._short_floats:  # by way of text, or 0.1 would be 0.10000000149
            widened = batch.column(position).cast(pa.string()).cast(pa.float64())
            batch = batch.set_column(position, batch.schema.names[position], widened)
        if self._names:
            batch = batch.rename_columns(self._names)
        rows: list[dict[str, Any]] = batch.to_pylist()
        for name, labels in self._labels.items():
            for row in rows:
                if isinstance(label := row[name], int):
                    row[name] = labels[label] if 0 <= label < len(labels) else None
        for name, feature in self._json.items():
            for row in rows:
                row[name] = _parse_json(row[name], feature)
        return rows


def _parse_json(value: Any, feature: Any) -> Any:
    if isinstance(feature, list) and feature:
        feature = {"feature": feature[0]}
    if not isinstance(feature, dict):
        return value
    if isinstance(value, str) and feature.get("_type") == "Json":
        with suppress(orjson.JSONDecodeError):
            parsed = orjson.loads(value)
            return value if isinstance(parsed, float) else parsed  # keep "1.50" as typed
    if isinstance(value, list):
        return [_parse_json(item, feature.get("feature")) for item in value]
    if isinstance(value, dict):
        return {key: _parse_json(item, feature.get(key)) for key, item in value.items()}
    return value


def slices(batch: pa.RecordBatch, target_bytes: int) -> Iterator[pa.RecordBatch]:
    """A batch in pieces that are small enough to turn into Python objects at once."""
    step = max(1, min(256, target_bytes * batch.num_rows // max(batch.nbytes, 1)))
    for start in range(0, batch.num_rows, step):
        yield batch.slice(start, step)


def without_dictionaries(batch: pa.RecordBatch) -> pa.RecordBatch:
    """A slice counts the whole dictionary of a categorical column in its size, until decoded."""
    for position, column in enumerate(batch.columns):
        if pa.types.is_dictionary(column.type):
            batch = batch.set_column(
                position, batch.schema.names[position], column.dictionary_decode()
            )
    return batch
