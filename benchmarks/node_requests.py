"""The requests that 16 and 256 nodes make of S3. The nodes are simulated in one process, and plan as real ones do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from benchmarks.bucket import bucket
from benchmarks.report import arguments, log, table, work_folder
from tests.ledger.simulated import Numbers, build_at_once
from tests.storage.proxy import Proxy

SHARDS_OF_A_NODE = 4


def requests(proxy: Proxy, nodes: int) -> Iterator[list[object]]:
    for what in ("build", "the same again, with nothing to do"):
        log(f"{nodes} nodes: {what}")
        proxy.requests()
        build_at_once(Numbers(), f"s3://bucket/{nodes}", list(range(nodes * SHARDS_OF_A_NODE)), nodes)
        kinds = Counter("LIST" if "list-type" in request.target else request.method for request in proxy.requests())
        total = sum(kinds.values())
        reads = total - kinds["PUT"] - kinds["LIST"]
        yield [what, nodes, f"{total:,}", *(count / nodes for count in (total, kinds["PUT"], reads, kinds["LIST"]))]


def main() -> None:
    counts = (2, 8) if arguments(__doc__).parse_args().quick else (16, 256)
    with work_folder("requests") as folder, bucket(folder) as (_, proxy):
        rows = sorted((row for nodes in counts for row in requests(proxy, nodes)), key=lambda row: str(row[0]))
    header = ["run", "nodes", "requests", "for each node", "of them writes", "reads", "listings"]
    table(header, rows, f"Requests on S3, where each node has {SHARDS_OF_A_NODE} shards and all run at once")


if __name__ == "__main__":
    main()
