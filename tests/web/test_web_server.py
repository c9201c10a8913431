"""`ptaskd web` as a command: its address, its end, the pools that it serves, and what monitors it."""

import fcntl
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from harness import WAIT_LIMIT, require, until

CHECKOUT = Path(__file__).parents[2]
PAGES = ["", "tasks", "tasks/1", "results", "timeline"]


def port_of(process):
    listening = (each for each in psutil.Process(process.pid).net_connections() if each.status == psutil.CONN_LISTEN)
    return next((each.laddr.port for each in listening), None)


def test_healthz_follows_the_pool_from_stopped_to_running_and_back(pool, serve):
    pool.configure("")
    site = serve(pool)
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[0-9a-f]{32}/", site.url)

    def health():
        answer = site.get(f"{site.origin}/healthz")
        found, wanted = json.loads(answer.text), pool.client.health()
        assert [each["check"] for each in found["problems"]] == [each["check"] for each in wanted["problems"]]
        return answer.status, found["state"]

    assert health() == (503, "down")
    pool.start(workers=1)
    assert health() == (200, "ok")
    pool.run("stop")
    assert health() == (503, "down")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_a_signal_ends_it_during_a_request_and_the_port_is_free_again(pool, serve, number, code):
    pool.configure("")
    site = serve(pool)
    with socket.create_connection(("127.0.0.1", site.port)) as unfinished:
        unfinished.sendall(b"GET /metrics HTTP/1.1\r\n")
        site.get("static/base.css")
        site.process.send_signal(number)
        assert site.process.wait(WAIT_LIMIT) == code
        assert serve(pool, listen=str(site.port)).origin == site.origin


def test_a_change_that_waits_for_the_store_holds_up_no_page_or_probe(pool, serve):
    pool.configure("")
    pool.client.submit("true")
    site = serve(pool, "--allow-changes")
    server = psutil.Process(site.process.pid)
    with ThreadPoolExecutor() as threads, open(pool / ".ptaskd/store.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        change = threads.submit(site.post, "actions/pause")
        until(lambda: any(file.path.endswith("/store.lock") for file in server.open_files()), "the change to wait")
        assert [site.get(path).status for path in ("tasks", f"{site.origin}/metrics")] == [200, 200]
        assert not change.done()
    assert change.result().status == 200


def test_a_bad_address_or_a_missing_pool_is_explained(pool):
    assert "there is no pool" in pool.run("web", code=3).stderr
    pool.configure("")
    for address in ("localhost", "127.0.0.1:65536", "::1:8642"):
        assert "such as 127.0.0.1:8642" in pool.run("web", "--listen", address, code=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = pool.run("web", "--listen", f"127.0.0.1:{taken.getsockname()[1]}", code=1)
    assert "already in use; choose another port" in done.stderr
    assert done.stdout == ""


def test_a_missing_extra_is_named(pool):
    program = "import sys; sys.modules['uvicorn'] = None; from ptaskd.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "web"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "pip install 'ptaskd[web]'" in done.stderr


def test_it_listens_on_ipv6(pool, serve):
    if "::1" not in [each.address for addresses in psutil.net_if_addrs().values() for each in addresses]:
        pytest.skip("this machine has no IPv6 loopback")
    pool.configure("")
    site = serve(pool, listen="[::1]:0")
    assert site.url.startswith("http://[::1]:")
    assert site.get("tasks").status == 200


def test_it_serves_the_record_of_a_batch_during_the_batch_and_after_it(pool, gate, serve):
    with pool.spawn("map", "--record", "run1", f"{gate.command}; exit {{}}", ":::", "3") as batch:
        try:
            gate.wait_until_reached()
            site = serve(pool, "--allow-changes", directory="run1")
            assert [site.get(path).status for path in PAGES] == [200] * len(PAGES)
            assert "/tasks/1" in site.get("tasks?state=running").text
        finally:
            gate.open()
        batch.communicate(timeout=WAIT_LIMIT)  # to close its stdout now would stop it
    assert [site.get(path).status for path in PAGES] == [200] * len(PAGES)
    assert "/tasks/1" in site.get("tasks?state=failed").text
    assert "--resume" in site.post("actions/retry?task=1").text


def test_it_serves_postgres_with_no_local_pool_and_starts_while_that_is_away(make_pool, host, url, relay, serve):
    host("worker").finish("echo from-afar")
    viewer = make_pool("viewer")
    viewer.configure(f'store = "{relay.reroute(url)}&password=hunter2"\n')
    relay.cut()
    site = serve(viewer)
    answers = [site.get(path) for path in PAGES]
    assert all("Cannot reach the PostgreSQL store" in answer.text for answer in answers)
    probes = [site.get(f"{site.origin}/{path}") for path in ("metrics", "healthz")]
    assert [probe.status for probe in probes] == [200, 503]
    assert 'ptaskd_problem{health_check="store"} 1' in probes[0].text
    assert "PostgreSQL" not in probes[0].text + probes[1].text
    relay.heal()
    healed = [site.get(path) for path in PAGES]
    assert [answer.status for answer in healed] == [200] * len(PAGES)
    assert "from-afar" in healed[1].text
    assert "hunter2" not in "".join(answer.text for answer in answers + probes + healed)


def test_prometheus_scrapes_it_with_the_settings_of_the_manual(pool, serve, tmp_path):
    program = require(shutil.which("prometheus"), "prometheus")
    pool.start(workers=1)
    pool.finish("true", "true", "false")
    site = serve(pool)
    settings = re.search(r"(?s)```yaml\n(.*?)```", (CHECKOUT / "docs/guides/dashboard.md").read_text())[1]
    (tmp_path / "prometheus.yml").write_text(
        "global: {scrape_interval: 1s}\n" + settings.replace("8642", str(site.port))
    )
    command = [program, "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]

    def succeeded():
        query = "ptaskd_tasks_ended_total%7Bstate=%22succeeded%22%7D"
        with suppress(ValueError):  # until it is ready, it answers with plain text
            return json.loads(site.get(f"http://127.0.0.1:{port}/api/v1/query?query={query}").text)["data"]["result"]

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
        try:
            port = until(lambda: port_of(prometheus), "Prometheus to listen")
            assert [sample["value"][1] for sample in until(succeeded)] == ["2"]
        finally:
            prometheus.kill()


def test_the_wheel_has_every_template_and_static_file(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    files = {str(file.relative_to(CHECKOUT)) for file in CHECKOUT.glob("ptaskd/web/[st]*/*")}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {"ptaskd/web/static/live.js", "ptaskd/web/templates/base.html"} <= files <= set(wheel.namelist())
