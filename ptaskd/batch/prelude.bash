# The shell's side of a task script. The front's side is script.py, and a worker's is berth.py.
#
# run_task forks a subshell at the call and parks it on a pipe, its berth. Each attempt is a fork of
# that subshell, so it sees what the call saw. The script holds no descriptor of ours: it reaches the
# front's through /proc, which fails at once when the front has gone.
#
# All of this runs under the script's options, traps, variables and functions. So no command here may
# fail unchecked, builtins are named as such, mapfile stands for read, which heeds IFS and TMOUT, and
# nothing on the way to a task is the condition of an `if` or `||`, where bash would switch `set -e` off.

__ptaskd_directory=$1
__ptaskd_turns=$2       # one word is the right to make one request; inside a task this is empty
__ptaskd_requests=$3
__ptaskd_berth=$4       # the pipe for the next call
__ptaskd_stdout=$5      # the script's own two streams
__ptaskd_stderr=$6
__ptaskd_scratch=$7
declare -A __ptaskd_pipes_read=()

# The turn is taken in the subshell, so a signal that ends the calling shell cannot lose it.
__ptaskd_define() {
    run_task() {
        { builtin local -; builtin set -- "$-" "$@"; builtin set +aevx; } 2>/dev/null
        builtin : "${__ptaskd_turns?run_task works in the task script and its subshells, not in another bash}"
        __ptaskd_hold_exit_trap
        ( builtin set -m; __ptaskd_park "$@" )
        (( $? == 0 )) || builtin exit 1
    }
}

# A bare `wait` also waits for the tasks so far.
wait() {
    { builtin local -; builtin set +x; } 2>/dev/null
    (( $# )) || { builtin wait; __ptaskd_await_tasks; builtin return 0; }
    builtin wait "$@" && builtin :
}

exit() {
    { __ptaskd_before_exit_command && builtin :; } 2>/dev/null
    builtin exit "$@"
}

# A pipe that the script reads is the input of its loop, and no task may eat from it.
read() {
    { builtin local - __ptaskd_input; builtin set +x; } 2>/dev/null
    if [[ -z $__ptaskd_turns ]]; then
        builtin unset -f read
    elif [[ -p /dev/fd/0 ]] && __ptaskd_describe_input; then
        __ptaskd_pipes_read[${__ptaskd_input#*mnt_id}]=1
    fi
    builtin read "$@" && builtin :
}

__ptaskd_describe_input() {
    builtin mapfile -d '' -u 9 __ptaskd_input 9<"/proc/$BASHPID/fdinfo/0" && [[ ${__ptaskd_input-} == *ino:* ]]
} 2>/dev/null

# Whether stdin was redirected for the task: it is not the script's own, and not yet read.
__ptaskd_input_is_the_tasks() {
    builtin local __ptaskd_input
    [[ -e /dev/fd/0 && ! /dev/fd/0 -ef ${__ptaskd_turns%/*}/0 ]] || builtin return 1
    __ptaskd_describe_input || builtin return 0
    [[ $__ptaskd_input == pos:?0[!0-9]* && -z ${__ptaskd_pipes_read[${__ptaskd_input#*mnt_id}]-} ]]
}

# A request is its count of words, and the words. It uses up the turn.
__ptaskd_take_turn() {
    builtin mapfile -d '' -n 1 __ptaskd_turn 2>/dev/null <"$__ptaskd_turns" && [[ ${__ptaskd_turn-} ]]
}

__ptaskd_request() {
    builtin printf '%s\0' "$#" "$@" >|"$__ptaskd_requests"
}

# A waiter takes a berth too, which closes when no task is open, or when the batch ends.
# With `leave`, it also says that the script has come to its end.
__ptaskd_await_tasks() {
    [[ -z $__ptaskd_turns ]] || (
        builtin trap '' TERM
        __ptaskd_take_turn && { __ptaskd_request "${1-wait}" && builtin mapfile; } <"$__ptaskd_berth"
    ) 2>/dev/null || builtin :
}

# Whether the script has called register_tasks itself, maybe in a subshell. The front tells in each turn.
__ptaskd_has_registered() (
    __ptaskd_take_turn && __ptaskd_request pass && [[ $__ptaskd_turn == registered ]]
)

# Have the main shell's EXIT trap begin by waiting for the tasks.
__ptaskd_hold_exit_trap() {
    builtin local __ptaskd_trap
    if [[ $BASHPID == "$$" ]] && builtin trap -p EXIT 2>/dev/null >|"$__ptaskd_scratch"; then
        builtin mapfile -d '' __ptaskd_trap <"$__ptaskd_scratch"
        if [[ ${__ptaskd_trap-} == "trap -- '"* && $__ptaskd_trap != "trap -- '{ __ptaskd_"* ]]; then
            builtin eval "builtin trap -- '{ __ptaskd_before_exit_trap && builtin :; } 2>/dev/null; '${__ptaskd_trap#trap -- }"
        fi
    fi
}

# An interrupted batch sends the script TERM, which would end a trap that is only waiting for its time.
__ptaskd_before_exit_trap() {
    builtin set -- "$?"
    builtin trap 'builtin :' TERM
    __ptaskd_await_tasks leave
    builtin return "$1"
}

__ptaskd_before_exit_command() {
    builtin set -- "$?"
    __ptaskd_hold_exit_trap
    builtin return "$1"
}

# Runs in a subshell of its own, so that the script's $! and its list of jobs stay as they were.
# Without `<&0`, bash would give what it puts in the background /dev/null for stdin.
__ptaskd_park() {
    builtin local __ptaskd_turn __ptaskd_orders __ptaskd_keeps_input=
    if __ptaskd_input_is_the_tasks; then __ptaskd_keeps_input=1; fi
    __ptaskd_take_turn || builtin exit 1
    command exec {__ptaskd_orders}<"$__ptaskd_berth" || builtin :
    __ptaskd_serve "$@" <&0 &
    builtin shift
    __ptaskd_request call "$!" "${FUNCNAME[*]}" "$@"
}

# An order is a worker's four pipes, and the attempt's four variables. The berth closes when the task has ended.
# The pipe for replies is opened for reading too, so that a worker's death costs this subshell no SIGPIPE.
__ptaskd_serve() {
    builtin local __ptaskd_order __ptaskd_reply __ptaskd_status
    while builtin mapfile -d '' -n 8 -u "$__ptaskd_orders" __ptaskd_order && (( ${#__ptaskd_order[@]} == 8 )); do
        if ! { command exec {__ptaskd_reply}<>"${__ptaskd_order[0]}"; } 2>/dev/null; then
            if [[ -e ${__ptaskd_order[0]} ]]; then builtin exit 1; fi
            builtin continue
        fi
        builtin set -m
        __ptaskd_attempt "$@" <&0 &
        builtin set +m
        __ptaskd_status=0
        builtin wait "$!" 2>/dev/null || __ptaskd_status=$?
        builtin printf '%s\n' "$__ptaskd_status" >&"$__ptaskd_reply"
        command exec {__ptaskd_reply}>&-
    done
}

# It tells the worker its PID, and runs only once the worker has that on record.
__ptaskd_attempt() {
    builtin local __ptaskd_release __ptaskd_options="${1//[^aehvx]/}"
    builtin set +m
    command exec {__ptaskd_orders}<&- {__ptaskd_release}<"${__ptaskd_order[1]}" || builtin exit 1
    [[ $__ptaskd_keeps_input ]] || command exec </dev/null
    __ptaskd_route_output
    builtin printf 'pid %s\n' "$BASHPID" >&"$__ptaskd_reply"
    builtin mapfile -d '' -n 1 -u "$__ptaskd_release" __ptaskd_turn && [[ ${__ptaskd_turn-} ]] || builtin exit 1
    command exec {__ptaskd_reply}>&- {__ptaskd_release}<&-
    builtin export "PTASKD_DIR=$__ptaskd_directory" "${__ptaskd_order[@]:4}"
    __ptaskd_turns=
    run_task() { ( builtin shift; "$@" ) }
    builtin shift 2
    if __ptaskd_is_program "${1-}"; then builtin set -- builtin exec -- "$@"; fi
    builtin set ${__ptaskd_options:+"-$__ptaskd_options"} -- "$@"
    "$@"
}

# A program takes the subshell's place, as in `( "$@" )`. That saves a fork.
__ptaskd_is_program() {
    builtin type -P -- "$1" && ! builtin declare -F -- "$1" && ! builtin enable -- "$1"
} >/dev/null 2>&1

# A stream that the call has redirected stays so. The script's own two become the attempt's.
__ptaskd_route_output() {
    if [[ /dev/fd/1 -ef $__ptaskd_stdout ]]; then command exec >|"${__ptaskd_order[2]}"; fi
    if [[ /dev/fd/1 -ef $__ptaskd_stderr ]]; then command exec >|"${__ptaskd_order[3]}"; fi
    if [[ /dev/fd/2 -ef $__ptaskd_stdout ]]; then command exec 2>|"${__ptaskd_order[2]}"; fi
    if [[ /dev/fd/2 -ef $__ptaskd_stderr ]]; then command exec 2>|"${__ptaskd_order[3]}"; fi
}

# The script stays for as long as its tasks, so that its traps see an interruption.
__ptaskd_finish() {
    __ptaskd_hold_exit_trap
    __ptaskd_await_tasks leave
    builtin exit "$__ptaskd_result"
}

# Bash gives up on a file with a syntax error with status 2, which its last command may return as well.
__ptaskd_was_read_whole() {
    (( $? != 2 )) || "$BASH" -O extglob -n "$__ptaskd_script"
}

__ptaskd_define
