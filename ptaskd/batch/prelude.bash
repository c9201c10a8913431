# The shell's side of a task script. The front's side is script.py, and a worker's is berth.py.
#
# run_task forks a subshell at the call and parks it on a pipe, its berth. Each attempt is a fork of
# that subshell, so it sees what the call saw. The script holds no descriptor of ours: it reaches the
# front's through /proc, which fails at once when the front has gone.
#
# All of this runs under the script's options, traps and functions. So no command here may fail
# unchecked, builtins are named as such, and nothing on the way to a task is the condition of an `if`
# or `||`, where bash would switch the task's `set -e` off.

__ptaskd_directory=$1
__ptaskd_turns=$2       # one byte is the right to make one request
__ptaskd_requests=$3
__ptaskd_berth=$4       # the pipe for the next call
__ptaskd_stdout=$5      # the script's own two streams
__ptaskd_stderr=$6
__ptaskd_scratch=$7
declare -A __ptaskd_pipes_read=()

__ptaskd_define() {
    run_task() {
        { local -; builtin set -- "$-" "$@"; builtin set +aevx; } 2>/dev/null
        local __ptaskd_turn __ptaskd_input __ptaskd_keeps_input=
        __ptaskd_hold_exit_trap
        __ptaskd_take_turn || builtin exit 1
        __ptaskd_judge_input
        ( builtin set -m; __ptaskd_park "$@" )
    }
}

# A bare `wait` also waits for the tasks so far.
wait() {
    (( $# )) || { builtin wait; __ptaskd_await_tasks; return; } 2>/dev/null
    builtin wait "$@"
}

exit() {
    { __ptaskd_hold_exit_trap && builtin :; } 2>/dev/null
    builtin exit "$@"
}

# A pipe that the script reads is the input of its loop, and no task may eat from it.
read() {
    {
        local __ptaskd_input
        if [[ -p /dev/fd/0 ]] && __ptaskd_describe_input; then
            __ptaskd_pipes_read[${__ptaskd_input#*mnt_id}]=1
        fi
    } 2>/dev/null
    builtin read "$@"
}

__ptaskd_describe_input() {
    IFS= builtin read -r -d '' -u 9 __ptaskd_input 9<"/proc/$BASHPID/fdinfo/0" || [[ $__ptaskd_input == *ino:* ]]
}

# A task keeps its stdin only where that was redirected for it: not the script's own, and not yet read.
__ptaskd_judge_input() {
    if [[ /dev/fd/0 -ef ${__ptaskd_turns%/*}/0 || ! -e /dev/fd/0 ]]; then
        return 0
    elif ! __ptaskd_describe_input; then
        __ptaskd_keeps_input=1
    elif [[ $__ptaskd_input == pos:?0[!0-9]* && -z ${__ptaskd_pipes_read[${__ptaskd_input#*mnt_id}]-} ]]; then
        __ptaskd_keeps_input=1
    fi
}

__ptaskd_take_turn() {
    local TMOUT=0
    { IFS= builtin read -r -N 1 __ptaskd_turn <"$__ptaskd_turns"; } 2>/dev/null
}

# A request is its count of words, and the words.
__ptaskd_request() {
    builtin printf '%s\0' "$#" "$@" >|"$__ptaskd_requests"
}

# After a "wait", the front hands out the next turn only when every task has ended.
__ptaskd_await_tasks() {
    local __ptaskd_turn
    __ptaskd_take_turn && __ptaskd_request wait && __ptaskd_take_turn && __ptaskd_request pass || builtin :
}

# Whether the script has called register_tasks itself, maybe in a subshell. The front tells in each turn.
__ptaskd_has_registered() {
    local __ptaskd_turn
    __ptaskd_take_turn && __ptaskd_request pass && [[ $__ptaskd_turn == r ]]
}

# Have the script's EXIT trap begin by waiting for the tasks. Both functions leave $? as it was.
__ptaskd_hold_exit_trap() {
    local __ptaskd_status=$? __ptaskd_trap=
    if [[ $BASHPID == "$$" ]] && builtin trap -p EXIT 2>/dev/null >|"$__ptaskd_scratch"; then
        IFS= builtin read -r -d '' __ptaskd_trap <"$__ptaskd_scratch" || builtin :
        if [[ $__ptaskd_trap && $__ptaskd_trap != "trap -- '{ __ptaskd_"* ]]; then
            builtin eval "builtin trap -- '{ __ptaskd_before_exit && builtin :; } 2>/dev/null; '${__ptaskd_trap#trap -- }"
        fi
    fi
    [[ ${FUNCNAME[1]-} == exit ]] || return 0
    return "$__ptaskd_status"
}

__ptaskd_before_exit() {
    local __ptaskd_status=$?
    __ptaskd_await_tasks
    return "$__ptaskd_status"
}

# Runs in a subshell of its own, so that the script's $! and its list of jobs stay as they were.
# Without `<&0`, bash would give what it puts in the background /dev/null for stdin.
__ptaskd_park() {
    local __ptaskd_orders
    exec {__ptaskd_orders}<"$__ptaskd_berth"
    __ptaskd_serve "$@" <&0 &
    builtin shift
    __ptaskd_request call "$!" "${FUNCNAME[*]}" "$@"
}

# An order is a worker's four pipes, and the attempt's four variables. The berth closes when the task has ended.
# The pipe for replies is opened for reading too, so that a worker's death costs this subshell no SIGPIPE.
__ptaskd_serve() {
    local __ptaskd_order __ptaskd_reply __ptaskd_status
    builtin set -m
    while builtin mapfile -d '' -n 8 -u "$__ptaskd_orders" __ptaskd_order && (( ${#__ptaskd_order[@]} == 8 )); do
        { command exec {__ptaskd_reply}<>"${__ptaskd_order[0]}"; } 2>/dev/null || continue
        __ptaskd_attempt "$@" <&0 &
        __ptaskd_status=0
        builtin wait "$!" 2>/dev/null || __ptaskd_status=$?
        builtin printf '%s\n' "$__ptaskd_status" >&"$__ptaskd_reply"
        exec {__ptaskd_reply}>&-
    done
}

# It tells the worker its PID, and runs only once the worker has that on record.
__ptaskd_attempt() {
    local __ptaskd_release __ptaskd_turn
    builtin set +m
    exec {__ptaskd_orders}<&- {__ptaskd_release}<"${__ptaskd_order[1]}"
    [[ $__ptaskd_keeps_input ]] || exec </dev/null
    __ptaskd_route_output
    builtin printf 'pid %s\n' "$BASHPID" >&"$__ptaskd_reply"
    TMOUT=0 builtin read -r -N 1 -u "$__ptaskd_release" __ptaskd_turn || builtin exit 1
    exec {__ptaskd_reply}>&- {__ptaskd_release}<&-
    builtin export "PTASKD_DIR=$__ptaskd_directory" "${__ptaskd_order[@]:4}"
    builtin unset -f wait exit read
    run_task() { ( builtin shift; "$@" ) }
    if __ptaskd_is_program "$3"; then
        builtin set "-${1//[^hx]/}" -- exec -- "${@:3}"
    else
        builtin set "-${1//[^aehvx]/}" -- "${@:3}"
    fi
    "$@"
}

# A program takes the subshell's place, as in `( "$@" )`. That saves a fork.
__ptaskd_is_program() {
    builtin type -P -- "$1" && ! builtin declare -F -- "$1" && ! builtin enable -- "$1"
} >/dev/null 2>&1

# A stream that the call has redirected stays so. The script's own two become the attempt's.
__ptaskd_route_output() {
    if [[ /dev/fd/1 -ef $__ptaskd_stdout ]]; then exec >|"${__ptaskd_order[2]}"; fi
    if [[ /dev/fd/1 -ef $__ptaskd_stderr ]]; then exec >|"${__ptaskd_order[3]}"; fi
    if [[ /dev/fd/2 -ef $__ptaskd_stdout ]]; then exec 2>|"${__ptaskd_order[2]}"; fi
    if [[ /dev/fd/2 -ef $__ptaskd_stderr ]]; then exec 2>|"${__ptaskd_order[3]}"; fi
}

__ptaskd_define
