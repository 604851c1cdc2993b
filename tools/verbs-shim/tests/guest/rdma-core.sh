#!/bin/bash
# rdma-core's own tests, from python3-pyverbs: each must end the same way with the library as without.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

# outcomes [LAUNCHER...]: a line for each test.
outcomes() {
    # test_resize_cq counts on completions that it does not wait for, so the kernel must go first.
    chrt --idle 0 "$@" /usr/bin/python3 tests/run_tests.py --dev rxe0 --gid 1 -v >log 2>&1 || tail -n 60 log >&2
    grep -oE '^test_\w+ \(\S+\)|(\.\.\. |^)(ok|skipped|FAIL|ERROR)' log | tr '\n' ' ' | sed 's/\.\.\. //g; s/ test_/\ntest_/g'
}

cp -r /usr/share/doc/rdma-core/tests "$scratch"
cd "$scratch"
gunzip tests/*.gz
outcomes >without
outcomes rocecc run -- >with
grep 'not paced' log || true
diff without with || fail 'the outcomes differ'
holds 'tests that pass either way' "$(grep -c ' ok' with) >= 80"
