# Serves many models from the one port, in place of one profile:
#   [ROUTER_MODELS="a b"] docker compose -f compose.yaml -f compose/router.yaml up
# With no ROUTER_MODELS, it offers every model in the hub's cache that MODELS names.
services:
  server:
    command: [router, --host, 0.0.0.0, --port, "8000"]
    environment:
      ROUTER_MODELS:
      ROUTER_IDLE_TIMEOUT:
