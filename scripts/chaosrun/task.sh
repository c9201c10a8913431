# The body of every task, sourced as `. task.sh LINE BEHAVIOUR`. All that it does is append to the journal.
line=$1 behaviour=$2 root=${BASH_SOURCE%/*}
who=${3:-$PTASKD_TASK_ID $PTASKD_ATTEMPT ${PTASKD_DIR##*/} $PTASKD_TOKEN ${GPU:--}}

note() { echo "$1 $line $who" >> "$root/journal"; }
rest() { read -rt "$1" _ <> "$root/silence"; }
linger() { for _ in 1 2 3 4 5; do rest 0.02; note beat; done; }
beat() { until [ -e "$root/released-$line" ]; do rest 0.01; note beat; done; }

[ -n "$3" ] || note start
descriptors=(/proc/self/fd/*)
[ ${#descriptors[@]} -le 4 ] || note leak  # 0, 1, 2 and the listing itself

case $behaviour in
    brief) rest 0.005 ;;
    slow) linger ;;
    failing) [ "$PTASKD_ATTEMPT" != 1 ] || exit 1 ;;
    crashing) [ "$PTASKD_ATTEMPT" != 1 ] || kill -9 $$ ;;
    escaping) setsid bash -c 'trap "" TERM; . "$@"' _ "$BASH_SOURCE" "$line" escaped "$who" & wait $! ;;
    escaped) linger; exit ;;
    anonymous) exec env -i "$BASH" -c '. "$@"' _ "$BASH_SOURCE" "$line" slow "$who" ;;
    outlasting) echo "${PTASKD_DIR##*/}" >> "$root/host-of-$line"; until [ -e "$root/thawed-$line" ]; do rest 0.05; done ;;
    beating) setsid bash -c '. "$@"' _ "$BASH_SOURCE" "$line" beating-apart "$who" & beat; wait $! ;;
    beating-apart) touch "$root/beating-$line"; beat; exit ;;
    gathering) until [ -e "$root/dismissed" ]; do rest 0.02; done ;;
esac
read -r _ _ _ _ _ worker _ < /proc/$$/stat
[ -e "/proc/$worker/exe" ] || linger  # an orphan gives a second attempt time to overlap
note end
