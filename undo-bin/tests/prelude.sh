# What the shell scripts of the tests share.
user() { setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }
same() { [ "$1" = "$2" ] || { echo "expected '$2', and got '$1'"; exit 1; }; }
refused() {
    words=$1; shift
    if said=$("$@" 2>&1); then echo "not refused: $*"; exit 1; fi
    case $said in *"$words"*) ;; *) echo "refused for another reason: $said"; exit 1; esac
}
aborted() { status=0; "$@" || status=$?; same $status 9; }
# Skips the test if this machine cannot do something. In CI a program that is not installed is a failure.
needs() {
    "$@" && return
    [ $? != 127 ] || [ -z "${UNDO_TESTS_NEED_PROGRAMS-}" ] || { echo "not installed: $*"; exit 1; }
    echo "needs: $*"; exit 77
}
await() { for _ in $(seq 2000); do "$@" && return; sleep 0.01; done; exit 1; }
has() { case $1 in *"$2"*) ;; *) echo "expected '$2' in '$1'"; exit 1; esac; }
exits() { wanted=$1; shift; status=0; said=$("$@" 2>&1) || status=$?; same "$status: $said" "$wanted: $said"; }
entries() { undo-bin log 2>/dev/null | cut -d' ' -f1 | xargs; }
run() { undo-bin run -- sh -ec "$1"; }
record() { undo-bin record -- sh -ec "$1"; }
# File times lag by up to 10 ms, so history takes what is that young for work done during an entry.
age() { sleep 0.03; }
