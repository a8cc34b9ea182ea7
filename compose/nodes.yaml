# One model across hosts. On each, with the same profile:
#   NODE_RANK=0 HEAD=192.168.1.10 docker compose -f compose.yaml -f compose/nodes.yaml up
services:
  server:
    network_mode: host  # The ranks choose their own ports.
    ports: !reset []
    command: [serve, --host, "${BIND:-127.0.0.1}", --port, "${PORT:-8000}"]
    environment:
      ANYCARD_HEALTH_AT: ${BIND:-127.0.0.1}:${PORT:-8000}
      NODE_RANK: ${NODE_RANK:?number this host, from 0}
      HEAD: ${HEAD:?give the address of host 0}
