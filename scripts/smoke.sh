#!/bin/sh
# Proves that an OpenAI-style server answers sensibly.
# scripts/smoke.sh [URL] [--wait SECONDS] [--model NAME] [--expect TASK] [--junitxml FILE] [-k NAME]
#                  [--deep [--max-context TOKENS]]
root=$(dirname "$(dirname "$(readlink -f "$0")")")
bin=$("$root/scripts/venv.sh" host) || exit
PYTHONPATH="$root/src" exec "$bin/python" -P -m anycard.serve.smoke "$@"
