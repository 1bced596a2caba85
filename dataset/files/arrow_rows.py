"""Read Parquet and Arrow files a batch at a time, giving the rows that the same data has in JSON."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ...base.errors import UserError
from .charsets import BLOCK_SIZE
from .json_rows import DECODER

BATCH_ROWS = 256
PARQUET_MAGIC = b"PAR1"
ARROW_FILE_MAGIC = b"ARROW1\0\0"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
OPTION_FIELDS = {"choices", "options", "endings", "sol1"}


def arrow_rows(file: BinaryIO, path: Path, file_format: str) -> Iterator[tuple[int, Any]]:
    """Yield each row of a file whose format is "Parquet" or "Arrow", with its number."""
    import pyarrow

    number = 0
    try:
        schema, batches = _open(file, file_format)
        class_names = _class_names(schema)
        for batch in batches:
            for start in range(0, len(batch), BATCH_ROWS):
                for row in batch.slice(start, BATCH_ROWS).to_pylist():
                    number += 1
                    values = {field.name: _as_json(row[field.name], field.type) for field in schema}
                    yield number, values | {name: names.get(row[name]) for name, names in class_names.items()}
    except (pyarrow.ArrowException, OSError, json.JSONDecodeError) as error:
        raise UserError(
            f"{path} is a damaged or cut-off {file_format} file ({error}). Copy or download it again."
        ) from None


def _open(file: BinaryIO, file_format: str) -> tuple[Any, Iterator[Any]]:
    """Return a file's schema and its batches."""
    import pyarrow.ipc
    import pyarrow.parquet

    file.seek(0)
    start = file.read(len(ARROW_FILE_MAGIC))
    file.seek(0)
    if file_format == "Parquet":
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK_SIZE, pre_buffer=False)
        return parquet.schema_arrow, parquet.iter_batches(BATCH_ROWS, use_threads=False)
    if start == ARROW_FILE_MAGIC:
        reader = pyarrow.ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pyarrow.ipc.open_stream(file)
    return stream.schema, iter(stream)


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """Return the names of each column's classes. Hugging Face stores a label as a number, and its name here."""
    if not OPTION_FIELDS.isdisjoint(schema.names):  # The label is an index into the row's own options, and stays one.
        return {}
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features") or {}
    return {
        name: dict(enumerate(feature["names"]))
        for name, feature in features.items()
        if name in schema.names and isinstance(feature, dict) and feature.get("names")
    }


def _as_json(value: Any, arrow_type: Any) -> Any:
    """Parse values of the JSON type, and drop the null fields by which each object is padded to match the others."""
    if isinstance(value, str):
        return DECODER.decode(value) if getattr(arrow_type, "extension_name", None) == "arrow.json" else value
    if isinstance(value, dict):
        kept = (name for name, inner in value.items() if inner is not None or name == "content")
        return {name: _as_json(value[name], arrow_type.field(name).type) for name in kept}
    if isinstance(value, list) and hasattr(arrow_type, "key_type"):  # A map comes as a list of pairs.
        return {key: _as_json(inner, arrow_type.item_type) for key, inner in value}
    if isinstance(value, list):
        return [_as_json(inner, getattr(arrow_type, "value_type", None)) for inner in value]
    return value
