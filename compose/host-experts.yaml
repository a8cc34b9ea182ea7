# Lifts the limit on locked memory, for a model with experts in the host's RAM. `anycard up` adds
# this by itself. A rootless engine cannot raise the limit, and would refuse to start the container.
#   docker compose -f compose.yaml -f compose/host-experts.yaml up
services:
  server:
    ulimits:
      memlock: {soft: -1, hard: -1}
