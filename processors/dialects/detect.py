"""Which dialect a process speaks. It is generic until one of its rows proves another."""

from processors.dialects.base import Dialect
from processors.dialects.generic import Generic
from processors.dialects.mindie import Mindie
from processors.dialects.mindie_linked import MindieLinked
from processors.dialects.sglang import Sglang
from processors.dialects.vllm import Vllm
from processors.rows import Row
from processors.watermarks import Process

DIALECTS: tuple[type[Dialect], ...] = (MindieLinked, Mindie, Vllm, Sglang, Generic)
BY_NAME = {dialect.name: dialect for dialect in DIALECTS}


def detect(row: Row, process: Process, neighbours: set[str]) -> type[Dialect] | None:
    return next((dialect for dialect in DIALECTS if dialect.claims(row, process, neighbours)), None)
