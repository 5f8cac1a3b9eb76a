"""A real Prometheus on loopback."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from tests.support.processes import background, free_address, get, require_tool, wait_until_ready


class Prometheus(NamedTuple):
    address: str

    def api(self, path, **parameters):
        status, body = get(self.address, f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, body
        return json.loads(body)["data"]

    def query(self, expression, **parameters):
        """The result of an instant query, as (labels, value) pairs."""
        result = self.api("query", query=expression, **parameters)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]


@contextmanager
def prometheus(targets=(), *, config=None, data=None, flags=()):
    """Scrape `targets` every second. `config` replaces top-level settings, and `data` is a TSDB folder to open."""
    program, address = require_tool("prometheus"), free_address()
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "scrape_configs": [{"job_name": "spanjoin", "static_configs": [{"targets": list(targets)}]}],
        **(config or {}),
    }
    with tempfile.TemporaryDirectory(prefix="spanjoin-prometheus-") as folder:
        file = Path(folder) / "prometheus.yml"
        file.write_text(json.dumps(settings))
        storage = f"--storage.tsdb.path={data or Path(folder) / 'data'}"
        with background(
            [program, f"--config.file={file}", f"--web.listen-address={address}", storage, *flags]
        ) as server:
            wait_until_ready(address, server, "/-/ready")
            yield Prometheus(address)
