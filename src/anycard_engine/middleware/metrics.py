"""Our own metrics, beside vLLM's at /metrics."""

import os

from prometheus_client import Counter, Gauge

from anycard.serve.supervisor.engine_process import RESTARTS

REFUSED = Counter("anycard_refused_requests", "Requests turned away, by status.", ["status"])
for _status in (400, 401, 408, 413, 429, 503):
    REFUSED.labels(_status)  # A counter that first appears at 1 shows no increase.
HEALTHY = Gauge(
    "anycard_healthy", "1 if the engine can run the model.", multiprocess_mode="livemin"
)
# Not a counter, since each run is a new process that is told the figure.
RESTARTED = Gauge(
    "anycard_engine_restarts", "Restarts since `serve` began.", multiprocess_mode="max"
)
RESTARTED.set(int(os.environ.get(RESTARTS, 0)))
