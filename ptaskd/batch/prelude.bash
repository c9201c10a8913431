# The shell's side of a task script. The foreground's side is script.py, and a worker's side is subshell.py.
#
# run_task forks a subshell at the call, and parks it: the subshell waits on a pipe of its own, its order pipe.
# For each order from a worker it forks one attempt, so every attempt sees the state of the call.
#
# To make a request of the foreground, a shell first reads a permit. There is one permit at a time. The requests are:
#   call PID CALLERS NAME CMD...   a subshell has been parked for this command
#   wait                           close my order pipe when no task is open, after `succeeded` if all tasks have
#   leave                          the same, and the script has come to its end
#   pass                           nothing; the shell only wanted to read the permit
#
# The script holds none of our descriptors. It opens the foreground's through /proc, which fails at once when the
# foreground has gone.
#
# All of this runs under the script's options, traps, variables and functions. So no command here may fail unchecked,
# and builtins are called through `builtin`. mapfile is used instead of read, which depends on IFS and TMOUT.
# Nothing on the way to a task is the condition of an `if` or `||`, where bash would switch `set -e` off.

__ptaskd_directory=$1
__ptaskd_permits=$2     # This is empty inside a task.
__ptaskd_requests=$3
__ptaskd_next_order_pipe=$4
__ptaskd_stdout=$5      # These two are the script's own streams.
__ptaskd_stderr=$6
__ptaskd_scratch=$7
declare -A __ptaskd_pipes_read=()

# The permit is taken in the subshell, so a signal that ends the calling shell cannot lose it.
__ptaskd_define() {
    run_task() {
        { builtin local -; builtin set -- "$-" "$@"; builtin set +aevx; } 2>/dev/null
        builtin : "${__ptaskd_permits?run_task works in the task script and its subshells, not in another bash}"
        __ptaskd_delay_exit_trap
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

wait_ok() {
    { builtin local -; builtin set +x; } 2>/dev/null
    builtin wait "$@" && __ptaskd_await_success && builtin :
}

exit() {
    { __ptaskd_before_exit_command && builtin :; } 2>/dev/null
    builtin exit "$@"
}

# A pipe that the script reads is the input of its loop, and no task may consume it.
read() {
    { builtin local - __ptaskd_input; builtin set +x; } 2>/dev/null
    if [[ -z $__ptaskd_permits ]]; then
        builtin unset -f read
    elif [[ -p /dev/fd/0 ]] && __ptaskd_describe_input; then
        __ptaskd_pipes_read[${__ptaskd_input#*mnt_id}]=1
    fi
    builtin read "$@" && builtin :
}

__ptaskd_describe_input() {
    builtin mapfile -d '' -u 9 __ptaskd_input 9<"/proc/$BASHPID/fdinfo/0" && [[ ${__ptaskd_input-} == *ino:* ]]
} 2>/dev/null

# Whether stdin was redirected for the task: it is not the script's own, and nothing has been read from it.
__ptaskd_stdin_is_for_task() {
    builtin local __ptaskd_input
    [[ -e /dev/fd/0 && ! /dev/fd/0 -ef ${__ptaskd_permits%/*}/0 ]] || builtin return 1
    __ptaskd_describe_input || builtin return 0
    [[ $__ptaskd_input == pos:?0[!0-9]* && -z ${__ptaskd_pipes_read[${__ptaskd_input#*mnt_id}]-} ]]
}

__ptaskd_take_permit() {
    builtin mapfile -d '' -n 1 __ptaskd_permit 2>/dev/null <"$__ptaskd_permits" && [[ ${__ptaskd_permit-} ]]
}

# A request is the number of its words, followed by the words. It uses up the permit.
__ptaskd_send_request() {
    builtin printf '%s\0' "$#" "$@" >|"$__ptaskd_requests"
}

# A waiting shell takes an order pipe too. The foreground closes it when no task is open, or when the batch ends.
__ptaskd_await_success() {
    [[ -z $__ptaskd_permits ]] || (
        builtin trap '' TERM
        __ptaskd_take_permit && { __ptaskd_send_request "${1-wait}" && builtin mapfile; } <"$__ptaskd_next_order_pipe" &&
            [[ ${MAPFILE-} == succeeded ]]
    ) 2>/dev/null
}

__ptaskd_await_tasks() {
    __ptaskd_await_success "$@" || builtin :
}

# Whether the script has called register_tasks itself, maybe in a subshell. Each permit tells this.
__ptaskd_has_registered() (
    __ptaskd_take_permit && __ptaskd_send_request pass && [[ $__ptaskd_permit == registered ]]
)

# Have the main shell's EXIT trap begin by waiting for the tasks.
__ptaskd_delay_exit_trap() {
    builtin local __ptaskd_trap
    if [[ $BASHPID == "$$" ]] && builtin trap -p EXIT 2>/dev/null >|"$__ptaskd_scratch"; then
        builtin mapfile -d '' __ptaskd_trap <"$__ptaskd_scratch"
        if [[ ${__ptaskd_trap-} == "trap -- '"* && $__ptaskd_trap != "trap -- '{ __ptaskd_"* ]]; then
            builtin eval "builtin trap -- '{ __ptaskd_before_exit_trap && builtin :; } 2>/dev/null; '${__ptaskd_trap#trap -- }"
        fi
    fi
}

# An interrupted batch sends the script TERM, which must not end an EXIT trap that is still waiting for the tasks.
__ptaskd_before_exit_trap() {
    builtin set -- "$?"
    builtin trap 'builtin :' TERM
    __ptaskd_await_tasks leave
    builtin return "$1"
}

__ptaskd_before_exit_command() {
    builtin set -- "$?"
    __ptaskd_delay_exit_trap
    builtin return "$1"
}

# Runs in a subshell of its own, so that the script's $! and its list of jobs stay as they were.
# Without `<&0`, bash would give what it puts in the background /dev/null for stdin.
__ptaskd_park() {
    builtin local __ptaskd_permit __ptaskd_orders __ptaskd_keeps_input=
    if __ptaskd_stdin_is_for_task; then __ptaskd_keeps_input=1; fi
    __ptaskd_take_permit || builtin exit 1
    command exec {__ptaskd_orders}<"$__ptaskd_next_order_pipe" || builtin :
    __ptaskd_serve_orders "$@" <&0 &
    builtin shift
    __ptaskd_send_request call "$!" "${FUNCNAME[*]}" "$@"
}

# An order has nine words: the paths of the worker's reply, release, stdout and stderr pipes, the attempt's four
# variables, and the variable of its GPU or an empty word. The order pipe closes when the task has ended.
# The pipe for replies is opened for reading too, so that this subshell gets no SIGPIPE if the worker dies.
__ptaskd_serve_orders() {
    builtin local __ptaskd_order __ptaskd_reply __ptaskd_status
    while builtin mapfile -d '' -n 9 -u "$__ptaskd_orders" __ptaskd_order && (( ${#__ptaskd_order[@]} == 9 )); do
        if ! { command exec {__ptaskd_reply}<>"${__ptaskd_order[0]}"; } 2>/dev/null; then
            if [[ -e ${__ptaskd_order[0]} ]]; then builtin exit 1; fi
            builtin continue
        fi
        builtin set -m
        __ptaskd_run_attempt "$@" <&0 &
        builtin set +m
        __ptaskd_status=0
        builtin wait "$!" 2>/dev/null || __ptaskd_status=$?
        builtin printf '%s\n' "$__ptaskd_status" >&"$__ptaskd_reply"
        command exec {__ptaskd_reply}>&-
    done
}

# The attempt tells the worker its PID, and runs the command only once the worker has noted that.
__ptaskd_run_attempt() {
    builtin local __ptaskd_release __ptaskd_options="${1//[^aehvx]/}"
    builtin set +m
    command exec {__ptaskd_orders}<&- {__ptaskd_release}<"${__ptaskd_order[1]}" || builtin exit 1
    [[ $__ptaskd_keeps_input ]] || command exec </dev/null
    __ptaskd_route_output
    builtin printf 'pid %s\n' "$BASHPID" >&"$__ptaskd_reply"
    builtin mapfile -d '' -n 1 -u "$__ptaskd_release" __ptaskd_permit && [[ ${__ptaskd_permit-} ]] || builtin exit 1
    command exec {__ptaskd_reply}>&- {__ptaskd_release}<&-
    builtin export "PTASKD_DIR=$__ptaskd_directory" "${__ptaskd_order[@]:4:4}"
    [[ -z ${__ptaskd_order[8]} ]] || builtin export "${__ptaskd_order[8]}"
    __ptaskd_permits=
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

# A stream that the call has redirected stays so. A stream that still is the script's own goes to the worker.
__ptaskd_route_output() {
    if [[ /dev/fd/1 -ef $__ptaskd_stdout ]]; then command exec >|"${__ptaskd_order[2]}"; fi
    if [[ /dev/fd/1 -ef $__ptaskd_stderr ]]; then command exec >|"${__ptaskd_order[3]}"; fi
    if [[ /dev/fd/2 -ef $__ptaskd_stdout ]]; then command exec 2>|"${__ptaskd_order[2]}"; fi
    if [[ /dev/fd/2 -ef $__ptaskd_stderr ]]; then command exec 2>|"${__ptaskd_order[3]}"; fi
}

# The script stays for as long as its tasks, so that its traps see an interruption.
__ptaskd_finish() {
    __ptaskd_delay_exit_trap
    __ptaskd_await_tasks leave
    builtin exit "$__ptaskd_result"
}

# Sourcing returns 2 after a syntax error. The file's last command may return 2 as well, so the syntax is checked.
__ptaskd_was_read_whole() {
    (( $? != 2 )) || "$BASH" -O extglob -n "$__ptaskd_script"
}

__ptaskd_define
