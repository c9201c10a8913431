#!/usr/bin/env bash
# Runs every command of an installed ptaskd once, and checks what each one did. It takes some seconds.
# It needs the extra "web", and curl.
#
#   scripts/smoke.sh PTASKD [SQLITE]      With SQLITE, such as 3.34, that version must be the one that wrote the store.
set -Eeuo pipefail
program=$(command -v "${1:-}") || { echo "usage: scripts/smoke.sh PTASKD [SQLITE], where PTASKD is an installed ptaskd" >&2; exit 2; }
program=$(realpath -s "$program")
sqlite=${2:-}
work=$(mktemp -d)
dashboard=
clean_up() {
    [[ -z $dashboard ]] || kill "$dashboard" 2>/dev/null || true
    for pool in "$work/pool" "$work/.local/state/ptaskd"; do
        "$program" -C "$pool" stop --grace 0 2>/dev/null || true
    done
    rm -rf "$work"
}
trap clean_up EXIT
trap 'echo "smoke.sh: line $LINENO failed" >&2; tail -n 5 "$work/stderr" >&2' ERR
unset "${!PTASKD_@}"
export PYTHONWARNINGS=default # so that deprecations and unclosed files show
mkdir "$work/pool"
cd "$work/pool"

ptaskd() {
    echo "$1" >>"$work/used"
    timeout 120 "$program" "$@" 2>>"$work/stderr"
}

personal() { HOME=$work XDG_RUNTIME_DIR=$work timeout 120 "$program" -u "$@" 2>>"$work/stderr"; }

# gives EXPECTED COMMAND...: the command succeeds, and prints just that.
gives() {
    local printed
    printed=$("${@:2}")
    [[ $printed == "$1" ]] || { echo "smoke.sh: '${*:2}' printed '$printed', not '$1'" >&2; return 1; }
}

# mentions TEXT COMMAND...: the command succeeds, and prints that among other things.
mentions() {
    local printed
    printed=$("${@:2}")
    [[ $printed == *"$1"* ]] || { echo "smoke.sh: '${*:2}' printed '$printed', without '$1'" >&2; return 1; }
}

# exits CODE COMMAND...
exits() {
    local code=0
    "${@:2}" >/dev/null || code=$?
    ((code == $1)) || { echo "smoke.sh: '${*:2}' exited with $code, not $1" >&2; return 1; }
}

eventually() {
    local deadline=$((SECONDS + 60))
    until "$@" 2>/dev/null; do
        ((SECONDS < deadline)) || return 1
        sleep 0.05
    done
}

ids() { ptaskd list --json "$@" | grep -oP '^\{"id": \K\d+' | xargs; }
get() { curl --silent --show-error --fail --noproxy '*' "$1" 2>>"$work/stderr"; }
supervisor() { cat .ptaskd/pids/supervisor.pid; }

check_lines_and_submitted_tasks() {
    cat >ptaskd.toml <<-'END'
	on_finish = "cat >> finished.json"
	[queues.sums]
	handler = "sha256sum --"
	[queues.calls]
	call = "words:shout"
	[schedules.leap]
	cron = "0 0 29 2 *"
	command = "true"
	END
    echo 'def shout(word): print(word.upper())' >words.py
    ptaskd start -n 2
    mentions 'OK: 2/2' ptaskd status
    echo 'echo 日本語 | cat' >>queue.fifo
    ptaskd wait
    gives 日本語 ptaskd logs 1
    echo words.py >>sums.fifo
    echo hello >>calls.fifo
    ptaskd wait
    gives "$(sha256sum words.py)" ptaskd logs --queue sums
    gives HELLO ptaskd logs --queue calls
    gives "$(seq 100000)" ptaskd submit --wait -- seq 100000
    exits 143 ptaskd submit --wait --timeout 100ms 'sleep 60'
    eventually grep -q '"id": 5' finished.json
}

check_changes_to_tasks() {
    ptaskd pause
    gives 6 ptaskd submit --name first 'exit 3'
    gives 7 ptaskd submit --after first 'echo second'
    gives 8 ptaskd submit 'echo never'
    gives '6 7 8' ids --state queued
    ptaskd cancel 8
    ptaskd resume
    exits 1 ptaskd wait 6-7
    mentions '"exit_code": 3' ptaskd show 6 --json
    ptaskd edit 6 --command 'echo first'
    ptaskd retry 6
    ptaskd wait 6-7
    gives $'first\nsecond' ptaskd logs 6-7
    gives 8 ids --state cancelled
}

check_a_task_runs_on_through_a_reload_and_again_after_a_restart() {
    local before
    before=$(supervisor)
    gives 9 ptaskd submit 'echo began >>attempts; until [ -e go ]; do sleep 0.05; done'
    eventually test -s attempts
    ptaskd scale 3
    ptaskd reload
    eventually mentions 'OK: 3/3' ptaskd status
    gives "$before" supervisor
    gives began cat attempts
    ptaskd restart
    touch go
    ptaskd wait 9
    gives $'began\nbegan' cat attempts
}

check_a_sweep_and_its_results() {
    gives $'10\n11' ptaskd map --submit --name sweep --grid n=2,3 'echo "{\"square\": $(expr {n} \* {n})}"'
    ptaskd wait 10-11
    mentions '"n": "3", "square": 9' ptaskd results --name sweep --json
}

check_requests_to_a_running_task() {
    gives 12 ptaskd submit --tty 'trap "echo >signalled" USR1; echo >asked; read -r word; echo $word >told'
    eventually test -s asked
    ptaskd suspend 12
    mentions '"suspended": true' ptaskd show 12 --json
    ptaskd unsuspend 12
    ptaskd signal USR1 12
    ptaskd send 12 yes
    ptaskd wait 12
    test -s signalled
    gives yes cat told
}

check_the_dashboard() {
    local url page
    echo web >>"$work/used"
    coproc { exec timeout 120 "$program" web --listen 127.0.0.1:0 2>>"$work/stderr"; }
    dashboard=$COPROC_PID
    read -r url <&"${COPROC[0]}"
    for page in '' tasks tasks/12 results timeline; do
        mentions '</main>' get "$url$page"
    done
    mentions ':root' get "${url}static/base.css"
    mentions '"ok":true' get "$url../healthz"
    kill "$dashboard"
    wait "$dashboard"
    dashboard=
}

check_a_backup_and_its_restore() {
    ptaskd backup "$work/backup.tar.gz"
    PTASKD_DIR=$work/restored ptaskd restore "$work/backup.tar.gz"
    PTASKD_DIR=$work/restored gives "$(seq 100000)" ptaskd logs 4
}

check_reports_and_pruning() {
    gives OK ptaskd health
    mentions 'OK: 3/3' ptaskd top
    mentions leap ptaskd schedules
    mentions 'ptaskd_workers_live 3' ptaskd metrics
    ptaskd prune --state succeeded
    gives '5 8' ids --all
    ptaskd stop
    exits 3 ptaskd status
    exits 3 ptaskd health
}

check_batches() {
    gives $'a\nb' ptaskd run -k --handler echo --record record - <<<$'a\nb'
    gives c ptaskd run -k --handler echo --record record --resume - <<<$'a\nb\nc'
    echo 'register_tasks() { run_task greet echo from a script; }' >tasks.sh
    mentions 'from a script' ptaskd run tasks.sh
    exits 1 ptaskd run - <<<false
    gives $'A B\nC' ptaskd map -k 'echo {} | tr a-z A-Z' ::: 'a b' c
    gives 'a b' ptaskd map --max-args 2 --record mapped echo ::: a b
    gives c ptaskd map --max-args 2 --record mapped --resume echo ::: a b c
    gives $'a\nb' ptaskd map -k --pipe --block 2 cat <<<$'a\nb'
}

check_the_executor() {
    local python script='import ptaskd
with ptaskd.Executor(2, record="called") as pool:
    print(pool.submit(lambda n: print("computed") or n * n, 7).result())'
    python=$(dirname "$(realpath "$program")")/python
    [[ -x $python ]] || python=python3 # outside a virtualenv
    gives $'computed\n49' timeout 120 "$python" -c "$script" 2>>"$work/stderr"
    gives 49 timeout 120 "$python" -c "$script" 2>>"$work/stderr"
}

check_the_personal_pool() {
    gives 'a b' personal submit --wait echo a b
    gives 'a b' personal logs last
    personal stop
}

check_setting_up() {
    mentions _PTASKD_COMPLETE ptaskd completion bash
    ptaskd units --dir units >/dev/null
    mentions ExecStart= cat units/ptaskd@.service
}

check_no_command_was_left_out() {
    local commands
    commands=$("$program" --help | sed -n '/^The pool:/,$p' | grep -oP '^  \K[a-z][a-z-]*' | sort)
    gives "$commands" sort -u "$work/used"
}

check_python_complained_of_nothing() {
    gives '' sed -n '/Warning: \|Traceback/p' "$work/stderr" .ptaskd/ptaskd.log
}

# A database's header has the version of the library that last wrote it.
check_the_version_of_sqlite() {
    local number
    number=$(od -An -j 96 -N 4 -t u4 --endian=big .ptaskd/tasks.db)
    written_by=$((number / 1000000)).$((number / 1000 % 1000))
    gives "${sqlite:-$written_by}" echo "$written_by"
}

check_lines_and_submitted_tasks
check_changes_to_tasks
check_a_task_runs_on_through_a_reload_and_again_after_a_restart
check_a_sweep_and_its_results
check_requests_to_a_running_task
check_the_dashboard
check_a_backup_and_its_restore
check_reports_and_pruning
check_batches
check_the_executor
check_the_personal_pool
check_setting_up
check_no_command_was_left_out
check_python_complained_of_nothing
check_the_version_of_sqlite
echo "smoke.sh: every command of $program works, with SQLite $written_by"
