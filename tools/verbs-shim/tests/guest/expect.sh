# shellcheck shell=bash
# For scripts that check several figures, so that one miss hides no other. They end with `all_held`.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

missed=0

# expect WHAT CONDITION: like `holds`, but the script goes on.
expect() { (holds "$@") || missed=1; }

all_held() { ((!missed)); }
