"""What all pages share, in a real browser: the buttons, the keyboard, live updates, and use through a proxy."""

import re
import shutil
import socket
import subprocess
from pathlib import Path

from harness import require, until
from playwright.sync_api import expect

MANUAL = Path(__file__).parents[2] / "docs/guides/dashboard.md"


def update(page):
    """Do at once what the page's timer would do."""
    page.evaluate("import(document.querySelector('script[src$=\"/live.js\"]').src).then(live => live.refresh())")


def press(page, name, answer):
    page.get_by_role("button", name=name).first.click()
    expect(page.locator("#toast")).to_contain_text(answer)


def tab_to(page, text):
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.innerText").strip() == text:
            assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
            return
    raise AssertionError(f"Tab never reaches {text}")


def test_each_button_changes_the_pool(pool, gate, serve, page):
    pool.start(workers=1)
    pool.write(gate.command)
    gate.wait_until_reached()
    site = serve(pool, "--allow-changes")
    page.goto(site / "tasks/1")
    press(page, "Cancel", "Cancelled task 1.")
    assert pool.state(1) == "cancelled"
    assert "through the dashboard cancelled task 1" in pool.log()
    page.goto(site.url)
    press(page, "Pause", "Paused")
    assert pool.status()["paused"] == ["default"]
    page.goto(site / "tasks/1")
    press(page, "Retry", "Queued task 1 again.")
    assert pool.state(1) == "queued"
    page.goto(site.url)
    press(page, "Resume", "Resumed")
    gate.wait_until_reached(2)


def test_the_keyboard_reaches_a_task_and_cancels_it(pool, serve, page):
    pool.configure("")
    pool.client.submit("true")
    site, referrers = serve(pool, "--allow-changes"), set()
    page.on("request", lambda request: referrers.add(request.headers.get("referer")))
    page.goto(site.url)
    for text, path in (("Tasks", "tasks"), ("1", "tasks/1")):
        tab_to(page, text)
        page.keyboard.press("Enter")
        page.wait_for_url(site / path)
    tab_to(page, "Cancel")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    assert pool.state(1) == "cancelled"
    assert page.evaluate("document.activeElement.closest('main') !== null")
    assert referrers - {None, ""} == {f"{site.origin}/"}
    assert page.context.cookies() == []


def test_an_update_keeps_typed_text_focus_selection_and_scroll(pool, serve, page):
    pool.configure("")
    pool.client.submit_many(f"echo old-{number}" for number in range(30))
    page.goto(serve(pool) / "tasks")
    field = page.locator("input[name=name]")
    field.fill("half typ")
    pool.client.submit("echo first-new")
    expect(page.locator("main")).to_contain_text("first-new")
    expect(field).to_be_focused()
    expect(field).to_have_value("half typ")

    row = page.locator("tr", has_text="old-3").first
    row.get_by_role("link").first.focus()
    row.get_by_text("old-3").select_text()
    top = row.bounding_box()["y"]
    assert page.evaluate("scrollY") > 0
    pool.client.submit("echo second-new")
    pool.client.cancel(4)
    update(page)
    expect(row).to_contain_text("cancelled")
    assert page.evaluate("getSelection().toString()").strip() == "echo old-3"
    assert abs(row.bounding_box()["y"] - top) < 2
    expect(field).to_have_value("half typ")


def test_the_live_button_stops_and_starts_the_updates(pool, serve, page):
    pool.configure("")
    page.clock.install()
    page.goto(serve(pool) / "tasks")
    expect(page.locator("main")).to_contain_text("has no tasks")
    page.get_by_role("button", name="Live").click()
    page.evaluate("() => { const send = fetch; window.asked = 0; window.fetch = (...all) => (asked++, send(...all)); }")
    pool.client.submit("echo late")
    page.clock.run_for(60_000)
    assert page.evaluate("asked") == 0
    page.get_by_role("button", name="Live").click()
    expect(page.locator("main")).to_contain_text("echo late")


def test_every_page_fits_a_phone_and_follows_the_colour_scheme(pool, serve, page):
    pool.configure("")
    pool.client.submit("echo " + "long" * 100, name="name" * 15)
    site = serve(pool, "--allow-changes")
    page.set_viewport_size({"width": 360, "height": 700})
    for path in ("", "tasks", "tasks/1", "results", "timeline"):
        page.goto(site / path)
        assert (path, page.evaluate("document.documentElement.scrollWidth")) == (path, 360)
    for scheme, background in (("light", "rgb(245, 246, 249)"), ("dark", "rgb(15, 18, 26)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", background)


def test_a_page_says_when_the_store_is_away_and_when_the_server_is_gone(host, relay, serve, page):
    pool = host("viewer", workers=0, relayed=True)
    pool.client.submit("echo kept")
    site, banner = serve(pool), page.locator("#connection")
    relay.cut()
    page.goto(site / "tasks")
    expect(page.locator("h1")).to_have_text("The store is away")
    relay.heal()
    expect(page.locator("main")).to_contain_text("echo kept")
    page.wait_for_load_state()
    relay.cut()
    update(page)
    expect(banner).to_contain_text("The store is away")
    expect(page.locator("main")).to_contain_text("echo kept")
    relay.heal()
    update(page)
    expect(banner).to_be_hidden()
    site.close()
    update(page)
    expect(banner).to_contain_text("does not answer")
    serve(pool, listen=str(site.port))
    update(page)
    expect(banner).to_contain_text("Open the new URL")
    page.goto("about:blank")
    page.errors[:] = [error for error in page.errors if "Failed to load resource" not in error]


def test_the_reverse_proxy_of_the_manual_passes_pages_and_changes(pool, serve, browser, tmp_path):
    nginx = require(shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"), "nginx")
    openssl = require(shutil.which("openssl"), "openssl")
    pool.configure("")
    pool.client.submit("true")
    site = serve(pool, "--allow-changes")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x -keyout pool.key -out pool.crt"
    subprocess.run([openssl, *request.split()], cwd=tmp_path, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    server = re.search(r"(?s)```nginx\n(.*?)```", MANUAL.read_text())[1].replace("/etc/ssl/private/", "")
    server = server.replace("8642", str(site.port)).replace("listen 443", f"listen 127.0.0.1:{port}")
    scratch = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid nginx.pid; events {{}} http {{ {scratch} {server} }}"
    )
    command = [nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as proxy, browser.new_context(ignore_https_errors=True) as context:
        try:
            until((tmp_path / "nginx.pid").exists, "nginx to listen")
            page = context.new_page()
            page.on("dialog", lambda dialog: dialog.accept())
            page.goto(f"https://127.0.0.1:{port}/{site.token}/tasks/1")
            press(page, "Cancel", "Cancelled task 1.")
            assert page.goto(f"https://127.0.0.1:{port}/metrics").status == 404
        finally:
            proxy.kill()
