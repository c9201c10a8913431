"""Who may see the dashboard, who may change the pool, and what no page shows."""

import re

import psutil

PAGES = ["", "tasks", "tasks/1", "results", "timeline"]
CHANGES = ["actions/cancel?task=1", "actions/retry?task=1", "actions/pause", "actions/resume"]


def stopped_with_a_task(pool):
    pool.configure("")
    pool.client.submit("true")
    return pool


def test_everything_but_the_probes_needs_the_token(pool, serve):
    site, other = serve(stopped_with_a_task(pool), "--allow-changes"), serve(pool)
    for path in [*PAGES, "static/base.css"]:
        answer = site.get(path)
        assert (path, answer.status, answer.headers["Set-Cookie"]) == (path, 200, None)
        for wrong in ["", f"{other.token}/", f"{site.token[:-1]}/", f"{site.token}0/", "%FF%C3%A9/", "metrics/../"]:
            refused = site.get(f"{site.origin}/{wrong}{path}")
            assert refused.status == 403
            assert site.token not in refused.text + str(refused.headers)
    assert [site.post(f"{site.origin}/{change}").status for change in CHANGES] == [403] * 4
    assert site.get(site.url.removesuffix("/")).status == 200
    assert pool.state(1) == "queued"
    process = psutil.Process(site.process.pid)
    assert site.token not in str((process.cmdline(), process.environ()))
    assert not [
        file for file in pool.directory.rglob("*") if file.is_file() and site.token.encode() in file.read_bytes()
    ]


def test_only_a_host_header_that_names_this_machine_is_accepted(pool, serve):
    site = serve(stopped_with_a_task(pool))
    for address in (site.url, f"{site.origin}/metrics"):
        for host in ("localhost:9000", "LocalHost", "127.0.0.1", "[::1]:8642"):
            assert site.get(address, {"Host": host}).status == 200
        for host in ("other.example", "localhost.other.example:8642", "127.0.0.1.other.example", "[", ""):
            assert site.get(address, {"Host": host}).status == 400


def test_every_answer_has_the_strict_policy(pool, serve):
    site = serve(stopped_with_a_task(pool))
    for path in [*PAGES, "nowhere", "static/live.js", site.origin, f"{site.origin}/healthz"]:
        answer = site.get(path)
        policy = dict(rule.split(" ", 1) for rule in answer.headers["Content-Security-Policy"].split("; "))
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
        assert set(policy.values()) == {"'none'", "'self'"}
        assert answer.headers["X-Content-Type-Options"] == "nosniff"
        assert answer.headers["Cache-Control"] == "no-store"
    assert site.get("static/../app.py").status == 404


def test_without_allow_changes_there_is_no_button_and_no_change(pool, serve):
    site = serve(stopped_with_a_task(pool))
    assert not [path for path in PAGES if "/actions/" in site.get(path).text]
    for change in CHANGES[:3]:
        answer = site.post(change)
        assert answer.status == 403
        assert "--allow-changes" in answer.text
    assert (pool.state(1), pool.status()["paused"]) == ("queued", [])


def test_a_change_must_be_a_post_from_the_same_origin(pool, serve):
    site = serve(stopped_with_a_task(pool), "--allow-changes")
    for headers in (
        {"Origin": "http://other.example"},
        {"Origin": f"http://127.0.0.1:{site.port + 1}"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Origin": site.origin},
    ):
        assert site.post("actions/cancel?task=1", headers).status == 403
    assert site.get("actions/cancel?task=1").status == 405
    assert pool.state(1) == "queued"
    assert site.post("actions/cancel?task=1", {"Origin": site.origin}).text == "Cancelled task 1."
    assert pool.state(1) == "cancelled"


def test_a_change_cannot_submit_or_edit_and_a_bad_one_changes_nothing(pool, serve):
    site = serve(stopped_with_a_task(pool), "--allow-changes")
    before = pool.client.list()
    for change, status in {
        "submit?command=false": 404,
        "edit?task=1&command=false": 404,
        "retry?task=1&command=false": 400,
        "cancel": 400,
        "cancel?state=": 400,
        "cancel?name=": 400,
        "cancel?state=queued&nmae=x": 400,
        "cancel?task=2": 404,
        "cancel?task=%00": 400,
        f"cancel?task={'9' * 30}": 400,
        "pause?queue=nowhere": 400,
        "pause?queue=": 400,
        "pause?queue=%00": 400,
    }.items():
        assert (change, site.post(f"actions/{change}").status) == (change, status)
    assert (pool.client.list(), pool.status()["paused"]) == (before, [])


def test_no_page_shows_an_environment_and_no_probe_shows_a_task(pool, serve, monkeypatch):
    monkeypatch.setenv("INHERITED", "secret-of-the-shell")
    pool.start(workers=1)
    pool.client.submit("echo own-output; false", name="own-name", env={"GIVEN": "secret-of-the-task"}, wait=True)
    site = serve(pool)
    pages = "".join(site.get(path).text for path in PAGES)
    assert "own-name" in pages
    assert "secret-of" not in pages
    probes = [site.get(f"{site.origin}/{path}") for path in ("metrics", "healthz")]
    assert [each.status for each in probes] == [200, 200]
    assert not re.search(f"own-|secret-of|{pool.directory}", "".join(each.text for each in probes))


def test_no_error_of_a_probe_shows_a_path_or_a_setting(pool, serve):
    site = serve(stopped_with_a_task(pool))
    pool.configure('workers = "secret-of-the-file"')
    for probe in (f"{site.origin}/metrics", f"{site.origin}/healthz"):
        for headers in ({}, {"Accept": "text/html"}):
            answers = [site.get(probe, headers), site.post(probe, headers)]
            assert [each.text for each in answers if str(pool.directory) in each.text or "secret" in each.text] == []
            assert [each.status for each in answers] == [503, 405]
