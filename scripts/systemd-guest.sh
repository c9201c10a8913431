#!/bin/bash
# The checks that check-systemd.sh runs inside its guest, in order, as an operator would type them.
# They add users and units and kill processes, so they refuse to run anywhere else.
grep -q systemd.unit=checks.service /proc/cmdline || { echo 'run scripts/check-systemd.sh instead' >&2; exit 2; }

unit=ptaskd@demo.service socket=ptaskd@demo.socket
home=/var/lib/ptaskd/demo fifo=/run/ptaskd/demo.fifo

pool() { ptaskd -C $home "$@"; }
property() { systemctl show --value -p "$1" $unit; }
property_is() { [[ $(property "$1") == $2 ]]; }
task_has() { pool show "$1" --json | grep -q "$2"; }
has_lines() { [[ -e $1 && $(wc -l <"$1") -ge $2 ]]; }
same() { [[ $1 == "$2" ]]; }
is_ready_again() { property_is NRestarts "$(($1 + 1))" && property_is SubState running; }
in_journal() { journalctl -q -u $unit "${@:2}" | grep -q "$1"; }

override() {
    mkdir -p /run/systemd/system/$unit.d
    printf '%s\n' '[Service]' "$@" >/run/systemd/system/$unit.d/check.conf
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

systemctl --version | head -n 1
passed=0 failed=0
for check in $(grep -oP '^check_\w+' "$0"); do
    (set -ex; "$check") >/tmp/trace 2>&1
    status=$? title=${check#check_}
    if ((status == 0)); then
        echo "ok    ${title//_/ }"
        ((++passed))
    else
        echo "FAIL  ${title//_/ }"
        { tail -n 15 /tmp/trace; journalctl -q -n 25; } | cut -c 1-240 | sed 's/^/      /'
        ((++failed))
    fi
done
if ((failed)); then echo "$failed of $((passed + failed)) checks failed"; else echo "all $passed checks passed"; fi
