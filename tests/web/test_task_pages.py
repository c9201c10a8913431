"""The list of tasks, the results and a task's page, in a browser against a real pool."""

import html
import json
import re
import shlex
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from ptaskd.client.output_window import MOST_BYTES

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;"


def expect_ids(page, ids):
    expect(page.locator("tbody th")).to_have_text([str(each) for each in ids])


def click(page, link):
    page.get_by_role("link", name=link, exact=True).click()


@contextmanager
def no_updates(page):
    """Doing one last update makes the page drop any that is under way."""
    page.get_by_role("button", name="Live").click()
    page.evaluate("import(document.querySelector('script[src$=\"/live.js\"]').src).then(live => live.refresh())")
    yield
    page.get_by_role("button", name="Live").click()


def test_list_is_filtered_and_paged_through_its_url(pool, serve, page):
    pool.start(workers=1)
    pool.client.submit("exit 3", name="bad", wait=True)
    pool.client.submit_many([{"command": "true", "name": f"part-{n % 2}"} for n in range(110)], delay="1h")
    site = serve(pool)
    page.goto(site / "tasks")
    expect_ids(page, range(111, 61, -1))

    page.get_by_label("Name").fill("part-0")
    page.keyboard.press("Enter")
    expect_ids(page, range(110, 10, -2))
    click(page, "Next")
    expect_ids(page, range(10, 0, -2))
    assert page.url == site / "tasks?after=12&name=part-0"
    click(page, "Previous")
    expect_ids(page, range(110, 10, -2))

    click(page, "Clear")
    click(page, "Failed 1")
    expect(page.locator("#task-1 .why")).to_have_text("exit 3")
    pool.client.submit("exit 4")
    expect_ids(page, [112, 1])

    page.get_by_label("Name").fill("7")
    page.keyboard.press("Enter")
    click(page, "Open task 7")
    expect(page.locator("h1")).to_have_text("Task 7 part-1")


def test_results_sort_by_any_column(pool, serve, page):
    pool.start()
    script = """echo '{"loss": 0.'$((100 - $1))'123456789}'; [ $1 != 3 ]"""
    (pool / "train").write_text(script)
    pool.run("map", "--submit", "--name", "sweep", "--grid", "n=9,10,3", "bash", "train", "{n}")
    pool.finish("true")
    page.goto(serve(pool) / "results")
    click(page, "sweep 3")
    expect(page.locator("thead th")).to_have_text(["id", "state", "n", "loss", "seconds", "peak_memory"])
    click(page, "n")
    expect_ids(page, [3, 1, 2])
    click(page, "loss")
    expect_ids(page, [2, 1, 3])
    page.get_by_role("link", name="loss").press("Enter")
    expect_ids(page, [3, 1, 2])
    expect(page.get_by_title("0.97123456789")).to_have_text("0.971235")
    page.get_by_label("State").select_option("succeeded")
    page.get_by_role("button", name="Filter").click()
    expect_ids(page, [1, 2])
    expected = pool.client.results(name="sweep", state="succeeded", sort="-loss")
    assert [row["id"] for row in expected] == [1, 2]


def test_task_is_followed_from_waiting_through_two_attempts(pool, gate, serve, page):
    pool.start()
    pool.client.submit(gate.command, name="fetch")
    command = f"echo try $PTASKD_ATTEMPT; echo oops >&2; {gate.command}; echo done; [ $PTASKD_ATTEMPT = 2 ]"
    pool.submit("--after", 1, "--retries", 1, command)
    pool.client.submit("true", name="report", after=2)
    page.goto(serve(pool) / "tasks/2")
    expect(page.locator("#waits")).to_contain_text("it waits for task 1")
    expect(page.locator("#parents tr")).to_have_text(re.compile(r"1\s+fetch\s+running"))
    expect(page.locator("#children tr")).to_have_text(re.compile(r"3\s+report\s+queued"))

    gate.let_through()
    expect(page.locator("#stdout pre")).to_have_text("try 1")
    expect(page.locator("#stderr pre")).to_have_text("oops")
    gate.open()
    expect(page.locator("#attempts .outcome")).to_have_text(["it exited with code 1", "succeeded"])
    expect(page.locator("#stdout pre")).to_have_text("try 2 done")
    click(page, "Attempt 1")
    expect(page.locator("#stdout pre")).to_have_text("try 1 done")


def test_long_output_is_followed_held_paged_and_downloaded(pool, gate, serve, page):
    pool.start(workers=1)
    pool.client.submit(f"seq 30000; {gate.command}; seq 30001 60000; echo more >&2; {gate.command}")
    site = serve(pool)
    page.goto(site / "tasks/1")
    text = page.locator("#stdout pre")
    expect(text).to_contain_text("30000")
    assert text.evaluate("text => text.scrollTop > 0 && text.scrollHeight - text.scrollTop - text.clientHeight < 2")

    with no_updates(page):  # one that came before the first scroll event would go back to the end
        text.press("Home")
        expect(page.locator("#stdout-held")).to_be_visible()
    gate.let_through()
    expect(page.locator("#stderr pre")).to_have_text("more")
    assert text.text_content().endswith("\n30000\n")
    text.press("End")
    expect(text).to_contain_text("60000")
    assert len(text.text_content()) <= MOST_BYTES

    click(page, "Start")
    expect(text).to_have_text(re.compile(r"^1\n2\n.*\n1000\n$", re.DOTALL))
    click(page, "Later")
    expect(text).to_have_text(re.compile(r"^1001\n"))
    assert site.get("tasks/1/stdout.txt").text == "".join(f"{n}\n" for n in range(1, 60001))


def test_names_commands_and_output_stay_text(pool, serve, page):
    pool.start(workers=1)
    printed = f"{MARKUP}\x1b[31mred\x1b[m\x01\udcff\n{json.dumps({MARKUP: MARKUP})}"
    command = f"printf %s {shlex.quote(printed)}"
    pool.client.submit_many([command] * 2, name=f"{MARKUP}\x1b", env={"KEY": "env-value-1"})
    pool.submit("false", env={"OTHER": "env-value-2"})
    pool.finish()
    site = serve(pool)
    page.set_viewport_size({"width": 360, "height": 700})
    for path in ("tasks", "results", "tasks/3", "tasks/1"):
        source = page.goto(site / path).text()
        assert "env-value" not in source
        assert not re.search("[\x01\x1b]", page.locator("main").text_content()), path
        assert page.locator("main img").count() == 0
        assert (MARKUP in page.locator("main").inner_text()) == (path != "tasks/3")
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
    assert page.locator("#command pre").text_content().count(r"\x1b[31mred\x1b[m\x01\xff") == 1
    assert page.locator("#stdout pre").text_content().startswith(f"{MARKUP}red␁\ufffd\n")
    expect(page.locator("#stdout .red")).to_have_text("red")
    page.locator("#details a").first.click()
    expect_ids(page, [2, 1])


def test_environment_in_a_rejected_line_is_not_shown(pool, serve):
    pool.start(workers=1)
    [task] = pool.finish('{"command": "deploy", "env": {"KEY": "env-value"}, "retrys": 1}')
    assert task.reason == "rejected"
    site = serve(pool)
    for path in ("", "tasks", "tasks/1"):
        text = html.unescape(site.get(path).text)
        assert '{"command": "deploy", "env"…' in text, path
        assert "env-value" not in text, path


def test_long_name_of_a_column_is_marked_as_cut_and_has_a_tooltip(pool, serve):
    pool.configure("")
    pool.client.submit("true", params={(name := "validation/" * 4 + "recall"): 1})
    assert f'title="{name}">{name[:39]}…</a>' in serve(pool).get("results").text


class LeavesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_python_call_is_shown_without_unpickling(pool, serve):
    pool.start(workers=1)
    with pool.client.executor() as executor:
        assert isinstance(executor.submit(abs, LeavesFileWhenUnpickled(pool / "unpickled")).exception(), TypeError)
    (pool / "unpickled").unlink()
    site = serve(pool)
    assert "abs(" in site.get("tasks").text
    assert "TypeError: bad operand type" in site.get("tasks/1").text
    assert site.get("results").status == 200
    assert not (pool / "unpickled").exists()


def test_bad_address_gets_a_sentence(any_pool, serve):
    any_pool.client.submit("true")
    site = serve(any_pool)
    for path, status, sentence in [
        ("tasks?state=faild", 400, "'faild' is not a state; did you mean 'failed'?"),
        ("tasks?state=failed,queued", 400, "give one state"),
        ("tasks?stat=failed", 400, "unknown key 'stat'"),
        ("tasks?queue=nosuch", 400, "there is no queue 'nosuch'"),
        ("tasks?name=a&name=b", 400, "several values for 'name'"),
        ("tasks?name=%00", 400, "NUL"),
        ("tasks?name=%ff[", 200, "No task matches this filter"),
        ("tasks?after=x", 400, "'x' is not a place in the list"),
        ("tasks?after=1&before=2", 400, "both 'after' and 'before'"),
        (f"tasks?state=failed&after={'9' * 18}.{'9' * 18}", 200, "There are no more tasks"),
        (f"tasks?parent={2**63 - 1}", 200, "No task matches this filter"),
        (f"tasks?exit_code={2**63}", 400, "is not a whole number"),
        ("results?order=up", 400, "'up' is neither ascending nor descending"),
        ("results?sort=nosuch&page=9", 200, "No task has a value for 'nosuch'"),
        ("tasks/2", 404, "there is no task 2"),
        (f"tasks/{2**63 - 1}", 404, "there is no task"),
        (f"tasks/{2**63}", 404, "there is no task"),
        ("tasks/%3Cb%3E", 404, "there is no task '<b>'"),
        ("tasks/1?attempt=2", 404, "task 1 has no attempt 2"),
        ("tasks/1?stream=stdin", 400, "'stdin' is neither stdout nor stderr"),
        ("tasks/1/stdout.txt", 404, "task 1 has not started"),
    ]:
        answer = site.get(path)
        assert (answer.status, sentence.lower() in html.unescape(answer.text).lower()) == (status, True), path
    assert '"problem">There is no task 2;' in site.get("tasks/2").text
    any_pool.client.cancel(1)
    answer = site.get("results?sort=nosuch")
    assert (answer.status, "there is no column 'nosuch'" in html.unescape(answer.text)) == (400, True)


def test_output_of_another_host_comes_from_the_store(host, gate, serve):
    worker, viewer = host("alpha"), host("beta", workers=0)
    worker.client.submit(f"echo small >&2; seq 300000; {gate.command}")
    gate.wait_until_reached()
    site = serve(viewer)
    assert "It runs on the host alpha" in site.get("tasks/1").text
    gate.open()
    worker.finish()
    text = site.get("tasks/1").text
    assert "\n300000\n</pre>" in text
    assert "\nsmall\n</pre>" in text
    assert text.count("The whole output is on the host alpha") == 1
    assert all('id="task-1"' in site.get(path).text for path in ("tasks?host=alpha", "results"))
    assert site.get("tasks/1/stdout.txt").text == viewer.stdout(1)
    assert "The whole output is on" not in serve(worker).get("tasks/1").text
