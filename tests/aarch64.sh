#!/bin/bash
# What scripts/check-aarch64 runs in its guest, under `softib run`. ONLY is a pattern for the C programs.
passed=0 failed=0

check() {
    if timeout "$LIMIT" "$@" >/tmp/output 2>&1; then
        passed=$((passed + 1))
    else
        failed=$((failed + 1))
        echo "FAIL $*"
        tail -n 3 /tmp/output
    fi
}

pair() {
    check bash -c "$1 & sleep $SETTLE; $2 && wait \$!"
}

check softib doctor
pair 'ibv_rc_pingpong -c -d softib0' 'ibv_rc_pingpong -c -d softib1 127.0.0.1'
pair 'rping -s -C 10 -V' 'rping -c -C 10 -V -a 127.1.0.1'
if grep -q 'KernelPageSize: *64 kB' /proc/self/smaps; then
    check softib run --private --hosts 2 -- bash -c \
        "ssh host1 rping -s -C 5 -V & sleep $((2 * SETTLE)); rping -c -C 5 -V -a host1-ib0 && wait \$!"
else
    echo "--hosts is left out: Debian's kernels have veth only as a module"
fi
for program in /tests/*; do
    [[ $program =~ ${ONLY:-.} ]] || continue
    for case in $("$program" --list); do check "$program" "$case"; done
    echo "after ${program##*/}: $passed passed, $failed failed"
done
[[ $failed == 0 ]]
