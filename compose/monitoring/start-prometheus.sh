#!/bin/sh
# /metrics needs the key, which Prometheus reads only from a file, and only without a byte-order mark.
set -eu
key=${VLLM_API_KEY:-$(cat /run/secrets/vllm_api_key)}
(umask 077 && printf %s "${key#"$(printf '\357\273\277')"}" >/tmp/key)
exec prometheus "$@"
