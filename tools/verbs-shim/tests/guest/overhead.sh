#!/bin/bash
# What rocecc run costs a lone flow, on instruction-counted time. Prints benchmark rows.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

# pair LAUNCHER COMMAND: prints what the client says.
pair() {
    # shellcheck disable=SC2086 # the words of a command
    {
        $1 $2 -d rxe0 >/dev/null &
        await_listener 18515
        $1 $2 -d rxe1 10.77.0.1
        wait $!
    }
}

bandwidth() { pair "$1" 'ib_write_bw -x 1 -F -N -n 32 --report_gbits' | awk '$1 ~ /^[0-9]+$/ { print $4 * 1000 }'; }
round_trip() { pair "$1" 'ibv_rc_pingpong -g 1 -e -s 64 -n 300' | awk '/usec\/iter/ { print $(NF - 1) }'; }

# thrice MEASURE LAUNCHER: a sorted JSON array of three measurements.
thrice() { for _ in 1 2 3; do "$1" "$2"; done | jq -cs sort; }

# row NAME UNIT TARGET MEASURE CONDITION
row() {
    jq -cn --arg name "$1 under rocecc run, beside the same without it (emulated)" --arg unit "$2" --arg target "$3" \
        --argjson with "$(thrice "$4" 'rocecc run --')" --argjson without "$(thrice "$4" '')" \
        "\$with[1] as \$ours | \$without[1] as \$peer |
        {\$name, \$ours, \$peer, \$unit, \$target, holds: ($5), spread: ((\$with[2] - \$with[0]) / \$ours)}"
}

# Faster and shorter links than the default show more of the software's delay.
rocecc-lab up --set fabric.link_rate=50Mbps --set fabric.link_delay=250us &>/dev/null
# shellcheck disable=SC2016 # jq's variables
{
    row ib_write_bw Mb/s 'within 3%' bandwidth '$ours >= 0.97 * $peer'
    row "ibv_rc_pingpong -e's round trip" us 'within 10%' round_trip '$ours <= 1.1 * $peer'
}
