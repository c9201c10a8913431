import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from harness import kill, require, until

MANUAL = Path(__file__).parents[2] / "docs/reference/monitoring.md"
AGE = 'oldest_ready_task_age_seconds{queue="default"}'


def scrape(pool):
    lines = (line.removeprefix("ptaskd_").rpartition(" ") for line in pool.run("metrics").stdout.splitlines())
    return {name: float(value) for name, _, value in lines if not name.startswith("#")}


def promtool(*arguments, **options):
    program = require(shutil.which("promtool"), "prometheus")
    done = subprocess.run([program, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_metrics_and_the_manual_names_them_all(pool):
    pool.configure("[queues.idle]")
    pool.start()
    pool.finish("true", "false")
    for labels in ([], ["--label", b'pool=a"b\\c\nd\xff', "--label", "site=x"]):
        text = pool.run("metrics", *labels).stdout
        promtool("check", "metrics", input=text)
    assert 'ptaskd_up{pool="a\\"b\\\\c\\nd?",site="x"} 1' in text
    assert [name for name in re.findall(r"# TYPE (\w+)", text) if f"`{name}`" not in MANUAL.read_text()] == []


@pytest.mark.parametrize("label", ["pool", "a b=c", "queue=mine", "__name__=x"])
def test_a_bad_label_is_refused(pool, label):
    assert "--label" in pool.run("metrics", "--label", label, code=2).stderr


def test_metrics_match_the_pool(pool, gate):
    pool.configure("[queues.other]")
    pool.start(workers=2)
    pool.finish("true", "false", "sleep 0.2")
    kill(pool.workers()[0])
    until(lambda: scrape(pool).items() >= {"worker_respawns_total": 1, "workers_live": 2}.items())
    pool.client.pause("other")
    pool.client.submit("true", queue="other")
    pool.write(gate.command)
    gate.wait_until_reached()
    found = scrape(pool)
    assert [found[name] for name in ("up", "workers_live", "workers_wanted")] == [1, 2, 2]
    assert {name: value for name, value in found.items() if name.startswith(("tasks{", "queue_")) and value} == {
        'tasks{queue="default",state="running"}': 1,
        'tasks{queue="default",state="succeeded"}': 2,
        'tasks{queue="default",state="failed"}': 1,
        'tasks{queue="other",state="queued"}': 1,
        'queue_paused{queue="other"}': 1,
    }
    assert found['task_wait_seconds_count{queue="default"}'] == 4
    assert found['task_run_seconds_bucket{queue="default",le="+Inf"}'] == 3
    assert found['task_run_seconds_bucket{queue="default",le="0.1"}'] <= 2
    took = sum((task.finished_at - task.started_at).total_seconds() for task in pool.client.list("1-3"))
    assert found['task_run_seconds_sum{queue="default"}'] == pytest.approx(took, abs=0.01)
    pool.run("stop")
    assert [scrape(pool)[name] for name in ("up", "workers_live", "worker_respawns_total")] == [0, 0, 1]


def test_counters_never_fall(pool):
    def counters():
        return {name: value for name, value in scrape(pool).items() if re.search("_(total|count|sum|bucket)", name)}

    pool.start()
    pool.finish("true", "false", "true")
    before = counters()
    assert before['tasks_ended_total{queue="default",state="succeeded"}'] == 2
    pool.client.pause()
    pool.client.retry(2)
    assert pool.client.prune(all=True) == [1, 3]
    pool.run("restart")
    assert counters() == before
    assert scrape(pool)['tasks{queue="default",state="succeeded"}'] == 0


def test_the_oldest_ready_task_is_one_that_could_run(pool):
    pool.start(workers=1)
    pool.finish("false")
    pool.client.pause()
    delayed = pool.client.submit("true", delay="1h")
    pool.client.submit("true", after=delayed.id)
    assert scrape(pool)[AGE] == 0
    oldest = pool.client.submit("true")
    scrape(pool)
    pool.client.submit("true", priority=5)
    pool.client.retry(1)
    least = time.time() - oldest.submitted_at.timestamp()
    assert least - 0.001 <= scrape(pool)[AGE] <= time.time() - oldest.submitted_at.timestamp()


def test_the_alert_rules_of_the_manual_fire_when_they_should(tmp_path):
    (tmp_path / "rules.yml").write_text(re.search(r"(?s)```yaml\n(.*?)```", MANUAL.read_text())[1])
    (tmp_path / "cases.yml").write_text("""
rule_files: [rules.yml]
tests:
- interval: 1m
  input_series:
  - {series: 'ptaskd_workers_live{pool="well"}', values: 4x30}
  - {series: 'ptaskd_workers_wanted{pool="well"}', values: 4x30}
  - {series: 'ptaskd_workers_live{pool="down"}', values: 0x30}
  - {series: 'ptaskd_workers_wanted{pool="down"}', values: 4x30}
  - {series: 'ptaskd_oldest_ready_task_age_seconds{queue="quick"}', values: 3x30}
  - {series: 'ptaskd_oldest_ready_task_age_seconds{queue="stuck"}', values: 0+60x30}
  - {series: 'ptaskd_oldest_ready_task_age_seconds{queue="paused"}', values: 0+60x30}
  - {series: 'ptaskd_queue_paused{queue="paused"}', values: 1x30}
  - {series: 'ptaskd_queue_paused{queue="stuck"}', values: 0x30}
  - {series: 'ptaskd_problem{pool="full", health_check="disk"}', values: 1x30}
  - {series: 'ptaskd_problem{pool="well", health_check="disk"}', values: 0x28 1 1}
  promql_expr_test:
  - expr: count by (alertname, pool, queue) (ALERTS{alertstate="firing"})
    eval_time: 30m
    exp_samples:
    - {labels: '{alertname="PtaskdFailing", pool="full"}', value: 1}
    - {labels: '{alertname="PtaskdWorkersMissing", pool="down"}', value: 1}
    - {labels: '{alertname="PtaskdQueueBehind", queue="stuck"}', value: 1}
""")
    promtool("check", "rules", "rules.yml", cwd=tmp_path)
    promtool("test", "rules", "cases.yml", cwd=tmp_path)
