"""Prints the rows of the Parquet or Arrow file on standard input as JSON, one a line. bitsmith carries this text."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from typing import Any

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    sys.exit(3)
if int(pa.__version__.partition(".")[0]) < 20:
    sys.exit(3)


def batches() -> Iterator[Any]:
    source = sys.stdin.buffer
    magic = source.read(4)
    source.seek(0)
    if magic == b"PAR1":
        file = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        for group in range(file.num_row_groups):
            yield from file.iter_batches(256, [group], use_threads=False)
    elif magic == b"ARRO":
        reader = pa.ipc.open_file(source)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(source)


def decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores a value of no fixed shape as JSON text."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, dict):
        return {k: decoded(v, kind.item_type if pa.types.is_map(kind) else kind[k].type) for k, v in value.items()}
    return [decoded(item, kind.value_type) for item in value] if isinstance(value, list) else value


def as_text(value: Any) -> str | None:
    """Dates and the like are spelled out. Bytes that are not text, such as an image, are left out."""
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        return None


for batch in batches():
    row_type = pa.struct(list(batch.schema))
    has_json = "arrow.json" in str(row_type)
    for row in batch.to_pylist(maps_as_pydicts="lossy"):
        line = json.dumps(decoded(row, row_type) if has_json else row, ensure_ascii=False, default=as_text)
        sys.stdout.buffer.write(line.encode() + b"\n")
