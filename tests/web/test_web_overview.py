"""The overview, in a real browser and against real pools."""

import os
import signal

from harness import until
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"
SETTINGS = f"""
[resources.card]
items = ["a", "b"]
[queues.slow]
limit = 3
rate = "10/m"
[schedules.nightly]
every = "36h"
command = "echo '{MARKUP}'"
"""


def rows(page, section):
    return [" ".join(text.split()) for text in page.locator(f"#{section} tbody tr").all_inner_texts()]


def test_the_overview_shows_a_busy_pool(any_pool, gate, serve, page):
    pool = any_pool
    pool.configure((pool / "ptaskd.toml").read_text() + SETTINGS)
    pool.start(workers=2)
    pool.client.submit(gate.command, needs={"card": 1})
    gate.wait_until_reached()
    pool.write("true", "true", "exit 3", f"exit 3 # {MARKUP}", "kill -9 $$")
    pool.run("wait", "2-6", code=1)
    pool.client.pause("slow")
    pool.client.submit("true", queue="slow")
    site = serve(pool)
    page.goto(site.url)

    expect(page.locator("#health")).to_have_text("✓ The pool is healthy Paused: slow")
    counts = ["Queued 1", "Running 1", "Succeeded 2", "Failed 3", "Cancelled 0"]
    expect(page.locator("#counts a")).to_have_text(counts)
    expect(page.locator("#throughput h3")).to_have_text(["2 succeeded", "3 failed"])
    default, slow = rows(page, "queues")
    assert default == "default 0 1 2 3"
    assert slow.startswith("slow paused 1 0 0 0")
    assert slow.endswith("3 at once, 10/min")
    assert [row.split(" ", 1)[1] for row in rows(page, "hosts")] == ["up 1 of 2"]
    assert sorted(rows(page, "resources")) == ["card 1 of 2 task 1 [a]", "gpu 0 of 2 no task"]
    [schedule] = rows(page, "schedules")
    assert schedule.startswith("nightly every 1d12h")
    assert schedule.endswith(f"echo '{MARKUP}'")
    expect(page.locator("#failures tbody th")).to_have_text(["exit 3", "SIGKILL"])
    expect(page.locator("#failures tbody .number")).to_have_text(["2", "1"])
    expect(page.locator("#failures code").first).to_have_text(f"exit 3 # {MARKUP}")
    expect(page.locator("main img, main button")).to_have_count(0)

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("link", name="SIGKILL").click()
    expect(page.locator("main tbody tr")).to_have_count(1)
    expect(page.locator("main tbody tr")).to_contain_text("kill -9")


def test_an_empty_pool_says_so_until_it_has_work(pool, serve, page):
    pool.start(workers=1)
    page.goto(serve(pool).url)
    expect(page.locator("#no-tasks")).to_contain_text("This pool has no tasks")
    pool.finish("true")
    expect(page.locator("#throughput h3")).to_have_text(["1 succeeded", "0 failed"])
    page.get_by_role("link", name="24h").click()
    expect(page.locator("#throughput h2")).to_contain_text("tasks per 30 minutes")
    page.locator("#throughput summary").press("Enter")
    expect(page.locator("#throughput tbody .number")).to_have_text(["1", "0"])
    page.locator(".band.succeeded a").click()
    expect(page.locator("#timeline h2")).to_contain_text("1 attempt")


def test_a_problem_is_shown_in_the_words_of_health(pool, serve):
    pool.start(workers=1)
    site, supervisor = serve(pool), pool.supervisor()
    os.kill(supervisor, signal.SIGSTOP)
    try:
        until(lambda: "The pool needs attention" in (text := site.get().text) and str(supervisor) in text)
    finally:
        os.kill(supervisor, signal.SIGCONT)
    pool.run("stop")
    assert "The pool is not running" in site.get().text


def test_a_shared_store_shows_its_hosts_without_a_local_pool(host, serve, page):
    host("alpha", workers=2).finish("true")
    host("beta").run("stop")
    site = serve(host("laptop", workers=0))
    page.goto(site.url)
    expect(page.locator("#health")).to_contain_text("The pool is healthy")
    assert rows(page, "hosts") == ["alpha up 0 of 2", "beta down"]
    expect(page.locator("#resources")).to_have_count(0)
    page.goto(site / "timeline")
    expect(page.locator("#timeline h3")).to_have_text(["alpha"])
    expect(page.locator(".workers .worker")).to_have_count(2)


def test_the_record_of_a_batch_has_an_overview_and_a_timeline(pool, serve):
    pool.run("run", "--record", "record", "-", input="true\nexit 7\n", code=1)
    site = serve(pool, directory="record")
    assert "exit 7" in site.get().text
    assert "2 attempts" in site.get("timeline").text
