# Checks that a stream rides out a short loss of its link, and fails on a long one.
#
#   softib run --private -- sh failover.sh
#
# It needs Debian's perftest and iproute2. Put your own programs in place of ib_write_bw.
set -e

# Starts a server on this TCP port, and then its client. The status is the client's.
stream() {
    timeout 60 ib_write_bw -F -d softib0 -p "$1" &
    while :; do
        listeners=$(ss -Hltn "sport = $1") || exit
        [ -z "$listeners" ] || break
        kill -0 $! 2>/dev/null || { echo "the server did not start" >&2; exit 1; }
        sleep 0.1
    done
    ib_write_bw -F -d softib1 -p "$1" 127.0.0.1
}

# By default ib_write_bw tries 8 times, for 67 ms each.
softib link down softib0:1 after_requests=1000 for=100ms
stream 18601

softib link down softib0:1 after_requests=1000
if stream 18602; then echo "the stream did not notice" >&2; exit 1; fi
wait
echo passed
