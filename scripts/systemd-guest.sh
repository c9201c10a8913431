#!/bin/bash
# The checks that check-systemd.sh runs inside its guest, in order, as an operator would type them.
# They add users and units and kill processes, so they refuse to run anywhere else.
grep -q systemd.unit=checks.service /proc/cmdline || { echo 'run scripts/check-systemd.sh instead' >&2; exit 2; }

unit=ptaskd@demo.service socket=ptaskd@demo.socket
home=/var/lib/ptaskd/demo fifo=/run/ptaskd/demo.fifo drop_ins=/run/systemd/system/$unit.d

pool() { ptaskd -C $home "$@"; }
property() { systemctl show --value -p "$1" $unit; }
property_is() { [[ $(property "$1") == $2 ]]; }
task_has() { pool show "$1" --json | grep -q "$2"; }
has_lines() { [[ -e $1 && $(wc -l <"$1") -ge $2 ]]; }
same() { [[ $1 == "$2" ]]; }
is_ready_again() { property_is NRestarts "$(($1 + 1))" && property_is SubState running; }
in_journal() { journalctl -q -u $unit "${@:2}" | grep -q "$1"; }

override() {
    mkdir -p $drop_ins
    printf '%s\n' '[Service]' "$@" >$drop_ins/check.conf
    systemctl daemon-reload
}

eventually() {
    local deadline=$((SECONDS + 120))
    until { "$@"; } 2>/dev/null; do
        ((SECONDS < deadline)) || return 1
        sleep 0.3
    done
}

# Starts a task that notes each attempt in NAME.began, and NAME.ended once the file NAME.go exists.
hold() {
    echo "echo \$\$ >>$1.began; until [ -e $1.go ]; do sleep 1; done; echo \$\$ >>$1.ended" >>$fifo
    eventually has_lines "$home/$1.began" 1
}

# From here on in a check, the names above mean the user unit of `someone`.
use_the_user_unit() {
    runtime=/run/user/$(id -u someone)
    unit=ptaskd.service socket=ptaskd.socket
    home=/home/someone/.local/state/ptaskd fifo=$runtime/ptaskd.fifo drop_ins=/run/systemd/user/$unit.d
    systemctl() { runuser -u someone -- env XDG_RUNTIME_DIR="$runtime" systemctl --user "$@"; }
}

# Root's commands load all of ptaskd before they change user, which is slow without KVM.
act_as_the_owner() {
    pool() { setpriv --reuid "$(stat -c %u $home)" --regid "$(stat -c %g $home)" --clear-groups ptaskd -C $home "$@"; }
}

submit() { pool submit --cwd $home "$@"; }
ends_with() { pool wait --timeout 2m "$1" || true; pool show "$1" --json | tee /dev/stderr | grep -q "$2"; }
tracking_is() { pool status | grep -qx "Process tracking: $1"; }
is_gone() { [[ ! -e /proc/$1/fd/0 ]]; }
cgroup_of() { sed 's|^0::|/sys/fs/cgroup|' "/proc/$1/cgroup"; }
last_attempt() { pool show "$1" --json | grep -oP "\"$2\": \K\d+" | tail -n 1; }

# Starts a task with a process that has a new session, no parent and no environment. Sets `task`, `escaper` and `worker`.
start_escaper() {
    rm -f $home/escaper*
    task=$(submit "[ -e escaper ] && exec sh -c '! [ -e /proc/\$(cat escaper)/fd/0 ]'; echo \$PPID >escaper.worker
        (setsid env -i sh -c 'echo \$\$ >escaper; exec sleep 1000' &); sleep 1000")
    eventually has_lines $home/escaper 1
    escaper=$(<$home/escaper) worker=$(<$home/escaper.worker)
}

check_units_install_from_the_wheel() {
    useradd --system --create-home ptaskd
    ptaskd units
    systemctl daemon-reload
    grep -q '^ExecStart=/usr/local/bin/ptaskd ' /etc/systemd/system/ptaskd@.service
}

check_start_returns_when_the_workers_are_ready() {
    systemctl enable --now $unit
    same "$(pool status | tail -n 1)" 'OK: 1/1'
    same "$(ps -o user= "$(property MainPID)")" ptaskd
    same "$(stat -c '%F %U %a' $fifo)" 'fifo ptaskd 600'
}

check_echo_runs_a_task_and_the_status_text_follows() {
    echo 'echo hello >/tmp/hello; env' >>$fifo
    pool wait
    same "$(</tmp/hello)" hello
    pool logs 1 >/tmp/env
    grep -q ^USER=ptaskd /tmp/env
    same "$(grep -E '^(NOTIFY_SOCKET|LISTEN_|WATCHDOG_|INVOCATION_ID|JOURNAL_STREAM)' /tmp/env)" ''
    eventually property_is StatusText '1/1 workers;* 1 succeeded*'
}

check_a_write_starts_a_stopped_pool() {
    systemctl stop $unit
    property_is ActiveState inactive
    echo 'echo >activated' >>$fifo
    eventually has_lines $home/activated 1
    eventually property_is SubState running
}

check_reload_takes_new_settings_and_code_with_a_task_running() {
    local before
    before=$(property MainPID)
    hold reload
    printf 'workers = 3\ngrace = "2s"\n' >$home/ptaskd.toml
    sed -i 's/^__version__ = .*/__version__ = "99.0"/' /opt/ptaskd/lib/python*/site-packages/ptaskd/__init__.py
    systemctl reload $unit
    same "$(pool status | tail -n 1)" 'OK: 3/3'
    same "$(property MainPID)" "$before"
    eventually in_journal 'ptaskd 99.0 reloaded'
    touch $home/reload.go
    pool wait
    same "$(<$home/reload.began)" "$(<$home/reload.ended)"
}

check_bad_settings_are_refused_and_logged_as_an_error() {
    local before
    before=$(property MainPID)
    cp $home/ptaskd.toml /tmp/good.toml
    echo 'wrokers = 4' >>$home/ptaskd.toml
    if systemctl reload $unit; then false; fi
    cp /tmp/good.toml $home/ptaskd.toml
    eventually in_journal 'refused.*wrokers' --priority err
    eventually property_is SubState running
    same "$(property MainPID)" "$before"
}

check_kill_9_of_the_whole_unit_loses_no_line() {
    local restarts writer
    restarts=$(property NRestarts)
    hold killed
    for n in {1..100}; do echo "echo $n >>numbers"; sleep 0.02; done >>$fifo &
    writer=$!
    eventually has_lines $home/numbers 5
    systemctl kill --signal STOP $unit
    for n in {101..200}; do echo "echo $n >>numbers"; done >>$fifo
    systemctl kill --signal KILL $unit
    for n in {201..300}; do echo "echo $n >>numbers"; done >>$fifo
    wait $writer
    eventually is_ready_again "$restarts"
    touch $home/killed.go
    pool wait
    same "$(sort -nu $home/numbers)" "$(seq 300)"
    same "$(pool list --json | grep -c '>>numbers')" 300
    same "$(wc -l <$home/killed.began) $(wc -l <$home/killed.ended)" '2 1'
}

check_a_task_that_runs_out_of_memory_fails_alone() {
    local before task
    before=$(property MainPID)
    systemctl set-property --runtime $unit MemoryMax=300M
    hold bystander
    task=$(pool submit --cwd / -- tail /dev/zero)
    eventually task_has "$task" '"state": "failed".*"signal": 9'
    grep -q '^oom_kill [1-9]' "/sys/fs/cgroup$(property ControlGroup)/memory.events"
    touch $home/bystander.go
    eventually has_lines $home/bystander.ended 1
    same "$(<$home/bystander.began)" "$(<$home/bystander.ended)"
    same "$(property MainPID)" "$before"
}

check_the_watchdog_spares_an_idle_pool_and_restarts_a_frozen_one() {
    local before restarts
    override WatchdogSec=10
    systemctl restart $unit
    before=$(property MainPID) restarts=$(property NRestarts)
    sleep 25
    same "$(property MainPID)" "$before"
    kill -STOP "$before"
    echo 'echo >>after-watchdog' >>$fifo
    eventually is_ready_again "$restarts"
    in_journal 'Watchdog timeout'
    eventually has_lines $home/after-watchdog 1
}

check_a_drain_outlasts_the_stop_timeout() {
    local stop
    override TimeoutStopSec=40 "ExecStop=/usr/local/bin/ptaskd -C $home stop --drain"
    hold drain
    systemctl stop $unit &
    stop=$!
    sleep 55
    touch $home/drain.go
    wait $stop
    same "$(<$home/drain.began)" "$(<$home/drain.ended)"
    property_is Result success
}

check_tasks_run_under_the_further_hardening_of_the_manual() {
    override ProtectSystem=strict ProtectHome=yes PrivateTmp=yes PrivateDevices=yes PrivateNetwork=yes \
        ProtectProc=invisible CapabilityBoundingSet= SystemCallFilter=@system-service
    systemctl restart $unit
    echo 'touch /home/ptaskd/x || echo >confined' >>$fifo
    eventually has_lines $home/confined 1
    systemctl reload $unit
    override
    systemctl restart $unit
}

check_stop_leaves_nothing_and_the_next_start_runs_the_task_again() {
    echo "setsid sleep 1000 & trap '' TERM; echo >>stubborn; [ -e stubborn.go ] || sleep 1000" >>$fifo
    eventually has_lines $home/stubborn 1
    systemctl stop $socket $unit
    same "$(pgrep -u ptaskd)" ''
    same "$(property Result) $(property ExecMainStatus)" 'success 0'
    [[ ! -e $fifo ]]
    touch $home/stubborn.go
    systemctl start $unit
    eventually has_lines $home/stubborn 2
    systemctl stop $socket $unit
    same "$(pgrep -u ptaskd)" ''
}

check_a_group_may_write_data_to_a_second_pool() {
    install -d -o ptaskd -g ptaskd /var/lib/ptaskd/words
    mkdir /etc/systemd/system/ptaskd@words.socket.d
    echo 'handler = "touch --"' >/var/lib/ptaskd/words/ptaskd.toml
    printf '%s\n' '[Socket]' SocketGroup=www-data SocketMode=0620 >/etc/systemd/system/ptaskd@words.socket.d/group.conf
    systemctl daemon-reload
    systemctl enable --now ptaskd@words
    if runuser -u nobody -- sh -c 'echo stranger >>/run/ptaskd/words.fifo'; then false; fi
    runuser -u www-data -- sh -c 'echo "a; b" >>/run/ptaskd/words.fifo'
    eventually test -e '/var/lib/ptaskd/words/a; b'
    systemctl stop ptaskd@words.socket ptaskd@words.service
}

check_the_user_unit_starts_by_a_write_reloads_and_stops() {
    local runtime
    useradd --create-home someone
    runtime=/run/user/$(id -u someone)
    user() { runuser -u someone -- env XDG_RUNTIME_DIR="$runtime" "$@"; }
    loginctl enable-linger someone
    eventually user systemctl --user daemon-reload
    user ptaskd units --user
    user systemctl --user daemon-reload
    user systemctl --user enable --now ptaskd.socket
    user sh -c 'echo "echo >~/ran" >>$XDG_RUNTIME_DIR/ptaskd.fifo'
    eventually has_lines /home/someone/ran 1
    eventually user systemctl --user reload ptaskd
    user systemctl --user stop ptaskd.socket ptaskd
    same "$(pgrep -u someone -f ptaskd)" ''
}

check_the_personal_pool_and_the_user_unit_are_one() {
    local runtime
    useradd --create-home other
    runtime=/run/user/$(id -u other)
    user() { runuser -u other -- env -C /home/other XDG_RUNTIME_DIR="$runtime" "$@"; }
    unit_has_the_pool() {
        same "$(user systemctl --user show --value -p MainPID ptaskd)" \
            "$(</home/other/.local/state/ptaskd/.ptaskd/pids/supervisor.pid)"
    }
    loginctl enable-linger other
    eventually user systemctl --user daemon-reload
    user ptaskd -u submit 'echo >>began; until [ -e go ]; do sleep 0.3; done'
    eventually has_lines /home/other/began 1
    user ptaskd units --user
    user systemctl --user daemon-reload
    user systemctl --user enable --now ptaskd
    unit_has_the_pool
    user sh -c 'touch go; echo "echo >~/line" >>$XDG_RUNTIME_DIR/ptaskd.fifo'
    user ptaskd -u wait
    same "$(cat /home/other/began /home/other/line | wc -l)" 2
    user ptaskd -u stop
    user env -u XDG_RUNTIME_DIR ptaskd -u submit --wait true
    unit_has_the_pool
    user ptaskd -u restart
    unit_has_the_pool
    same "$(user systemctl --user show --value -p NRestarts ptaskd)" 0
    user systemctl --user stop ptaskd.socket ptaskd
    same "$(pgrep -u other -f ptaskd)" ''
}

# Each of the following runs twice: for the system unit, and for the user unit.

cgroups_are_in_use() {
    cat >$home/ptaskd.toml <<-'SETTINGS'
	workers = 1
	grace = "2s"
	[queues.calls]
	call = "allocate:megabytes"
	SETTINGS
    echo 'def megabytes(count): return len(b"x" * (int(count) << 20))' >$home/allocate.py
    systemctl start $unit
    tracking_is 'cgroup (cpu, memory)'
}

cgroups_leave_no_escape_from_cancel_or_a_dead_worker() {
    start_escaper
    pool cancel "$task"
    ends_with "$task" '"state": "cancelled"'
    is_gone "$escaper"
    start_escaper
    kill -KILL "$worker"
    pool wait --timeout 2m "$task" # its second attempt fails if the escaper is still there
}

cgroups_leave_no_escape_after_a_reload_or_a_dead_supervisor() {
    local restarts
    start_escaper
    systemctl reload $unit
    kill -KILL "$worker"
    pool wait --timeout 2m "$task"
    start_escaper
    restarts=$(property NRestarts)
    kill -KILL "$(property MainPID)"
    eventually is_ready_again "$restarts"
    pool wait --timeout 2m "$task"
    tracking_is 'cgroup (cpu, memory)'
}

cgroups_are_shared_by_short_tasks_and_spare_what_those_leave_behind() {
    rm -f $home/{seen.*,left,long.*}
    pool pause
    { seq -f 'cp /proc/self/cgroup seen.%g' 30; echo 'sleep 1000 & echo $! >left'; } >>$fifo
    task=$(submit 'echo >long.began; sleep 1000')
    pool resume
    eventually has_lines $home/long.began 1
    pool cancel "$task"
    ends_with "$task" '"state": "cancelled"'
    same "$(basename "$(cgroup_of "$(<$home/left)")")" pool
    kill "$(<$home/left)"
    (($(cat $home/seen.* | grep -c /worker-1/) == 30 && $(sort -u $home/seen.* | wc -l) < 30))
    (($(find "/sys/fs/cgroup$(property ControlGroup)/worker-1" -mindepth 1 -type d | wc -l) <= 2))
}

cgroups_suspend_every_process() {
    start_escaper
    pool suspend "$task"
    eventually grep -qx 'frozen 1' "$(cgroup_of "$escaper")/cgroup.events"
    pool unsuspend "$task"
    eventually grep -qx 'frozen 0' "$(cgroup_of "$escaper")/cgroup.events"
    pool suspend "$task"
    systemctl reload $unit
    grep -qx 'frozen 1' "$(cgroup_of "$escaper")/cgroup.events"
    pool cancel "$task"
    ends_with "$task" '"state": "cancelled".*"signal": 15'
    is_gone "$escaper"
}

cgroups_limit_memory_also_of_functions_and_by_edit() {
    task=$(submit --max-memory 50M 'tail /dev/zero; sleep 1000')
    ends_with "$task" '"state": "failed".*"reason": "memory".*it used 50'
    task=$(submit --queue calls --max-memory 50M 200)
    ends_with "$task" '"state": "failed".*"reason": "memory"'
    submit --queue calls --max-memory 50M --wait 5
    submit --queue calls --wait 80
    rm -f $home/grown
    task=$(submit "python3 -c 'import time; kept = b\"x\" * (60 << 20); open(\"grown\", \"w\"); time.sleep(1000)'")
    eventually test -e $home/grown
    pool edit "$task" --max-memory 30M
    ends_with "$task" '"state": "failed".*"reason": "memory"'
}

cgroups_limit_cpu_time() {
    task=$(submit --max-cpus 0.1 'timeout 10 sh -c "while :; do :; done"; grep ^nr_throttled "/sys/fs/cgroup$(
        cut -d : -f 3 /proc/self/cgroup)/cpu.stat"')
    pool wait --timeout 2m "$task"
    pool logs "$task" | grep -q '^nr_throttled [1-9]'
    (($(last_attempt "$task" cpu_time) < 2))
}

cgroups_give_a_task_its_own_peak_memory() {
    local hog='python3 -c "import time; kept = b\"x\" * (40 << 20); time.sleep(8)"'
    task=$(submit "$hog & $hog; wait")
    pool wait --timeout 2m "$task"
    (($(last_attempt "$task" peak_memory) > 80 << 20))
    task=$(submit 'sleep 1')
    pool wait --timeout 2m "$task"
    (($(last_attempt "$task" peak_memory) < 5 << 20))
}

cgroups_are_not_used_by_a_pool_or_batch_inside_a_task() {
    task=$(submit 'rm -rf inner; mkdir inner; cd inner; cat /proc/self/cgroup
        echo "cat /proc/self/cgroup" | ptaskd run -
        export PTASKD_DIR=$PWD; sh -c "SYSTEMD_EXEC_PID=\$\$ exec ptaskd start --foreground --workers 1" >&2 &
        until ptaskd status >status; do sleep 1; done; ptaskd submit --wait "cat /proc/self/cgroup >seen" >&2
        cat seen; ptaskd stop >&2')
    pool wait --timeout 2m "$task"
    same "$(pool logs "$task" 2>/dev/null | uniq -c | awk '{ print $1 }')" 3
    grep -qx 'Process tracking: process tree' $home/inner/status
}

cgroups_are_not_used_without_delegation_and_begin_with_a_reload_from_the_first_release() {
    override Delegate=no
    systemctl restart $unit
    tracking_is 'process tree'
    rm -rf /opt/first $home/upgrade.*
    cp -a /first-release /opt/first
    override Delegate=no Environment=PYTHONPATH=/opt/first
    systemctl restart $unit
    hold upgrade
    rm -r /opt/first/*
    override
    systemctl reload $unit
    tracking_is 'cgroup (cpu, memory)'
    touch $home/upgrade.go
    start_escaper
    same "$(<$home/upgrade.began)" "$(<$home/upgrade.ended)"
    systemctl stop $socket $unit
    is_gone "$escaper"
    property_is Result success
}

# Runs the commands that are its further arguments, as one check with a title.
run() {
    local title=${1//_/ }
    (set -ex; for command in "${@:2}"; do "$command"; done) >/tmp/trace 2>&1
    if (($? == 0)); then
        echo "ok    $title"
        ((++passed))
    else
        echo "FAIL  $title"
        { tail -n 15 /tmp/trace; journalctl -q -n 25; } | cut -c 1-240 | sed 's/^/      /'
        ((++failed))
    fi
}

systemctl --version | head -n 1
uname -sr
passed=0 failed=0
for check in $(grep -oP '^check_\w+' "$0"); do run "${check#check_}" "$check"; done
for check in $(grep -oP '^cgroups_\w+' "$0"); do run "system unit: $check" act_as_the_owner "$check"; done
for check in $(grep -oP '^cgroups_\w+' "$0"); do run "user unit: $check" use_the_user_unit act_as_the_owner "$check"; done
if ((failed)); then echo "$failed of $((passed + failed)) checks failed"; else echo "all $passed checks passed"; fi
