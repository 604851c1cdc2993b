#!/bin/bash
# Events, threads, forks and the end of a QP: first without the library, which checks the checks.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

timeout 60 habits
timeout 60 rocecc run -- habits
timeout 60 rocecc run -- habits real-time
rocecc set --max-rate 5Mbps >/dev/null
timeout 60 rocecc run -- habits
