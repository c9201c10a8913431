"""The timeline, in a real browser and against real pools, and the windows of time that its address names."""

import re
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from ptaskd.model.history import Window
from ptaskd.model.units import show_duration
from ptaskd.web import windows

MARKUP = "</title></svg><img src=x onerror=alert(1)>"
WINDOWS = st.builds(
    lambda end, seconds: Window(end - seconds, end),
    st.floats(1.5e9, 2.5e9),
    st.floats(-1.99, 8.49).map(lambda exponent: 10**exponent),
)


def focused(page):
    return int(page.evaluate("document.activeElement.getAttribute('href')").rpartition("/")[2])


def test_a_straggler_and_an_idle_worker_are_plain_to_see(pool, gate, serve, page):
    pool.start(workers=2)
    pool.client.submit(gate.command, name=MARKUP)
    gate.wait_until_reached()
    pool.write("true", "false")
    pool.run("wait", "2-3", code=1)
    pool.run("scale", "3")
    page.goto(serve(pool) / "timeline")

    expect(page.locator(".workers .worker")).to_have_count(3)
    expect(page.locator("#timeline h2")).to_contain_text("3 attempts")
    straggler = page.locator(".workers .worker:has(.running)")
    assert straggler.locator("rect").bounding_box()["width"] > 0.9 * straggler.locator("> svg").bounding_box()["width"]
    expect(straggler.locator("> span").last).to_have_text(re.compile(r"^(9\d|100)%$"))
    expect(page.get_by_role("group", name="Worker 3")).to_have_text("3 0%")
    expect(straggler.locator("text")).to_have_text(f"1 {MARKUP}")
    expect(page.locator("#longest tbody tr").first).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator("a.bar.succeeded").focus()
    visited = []
    for key in ("Right", "Left", "Up" if pool.client.show(1).worker == 1 else "Down"):
        page.keyboard.press(f"Arrow{key}")
        visited.append(focused(page))
    assert visited == [3, 2, 1]
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("/tasks/1$"))


def test_the_window_moves_and_says_when_it_is_empty(pool, serve, page):
    pool.start(workers=1)
    site = serve(pool)
    assert "Nothing ran in this window" in site.get("timeline").text
    pool.finish("true")
    page.goto(site / "timeline?range=15m")
    expect(page.locator("a.bar")).to_have_count(1)
    for button, length, bars in (("Zoom out", "30m00s", 1), ("← Earlier", "30m00s", 0)):
        with page.expect_navigation():
            page.get_by_role("link", name=button).click()
        expect(page.get_by_label("Length")).to_have_value(length)
        expect(page.locator("a.bar")).to_have_count(bars)
    page.get_by_label("Until").fill("2020-01-01T12:00:01")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("#no-attempts")).to_contain_text("2020-01-01 11:30:01 to 12:00:01")


def test_the_form_follows_a_live_window_and_keeps_what_was_typed(pool, serve, page):
    pool.configure("")
    page.goto(serve(pool) / "timeline?range=15m")
    length, until = page.get_by_label("Length"), page.get_by_label("Until")
    length.fill("2h")
    length.blur()
    expect(until).not_to_have_value(until.input_value())
    expect(length).to_have_value("2h")


def test_many_short_attempts_become_bars_that_zoom_in(pool, serve, page):
    pool.start(workers=2)
    pool.finish(*["true"] * 1600)
    page.goto(serve(pool) / "timeline")
    expect(page.locator("#timeline h2")).to_contain_text("1,600 attempts")
    assert page.locator("a.bar").count() < 800
    with page.expect_navigation():  # a page that is still loading has no bars of either kind
        page.locator("a.bar.many").first.press("Enter")
    expect(page.locator("a.bar.many")).to_have_count(0)
    assert page.locator("a.bar.succeeded").count() > 1


def test_a_bad_window_is_refused_and_an_extreme_one_is_shown(pool, serve):
    pool.configure("")
    pool.client.submit("true")
    site = serve(pool)
    bad = [("range", text) for text in ("soon", "0", "-1h", "nan", "1e400", "9999d")]
    bad += [("until", text) for text in ("noon", "0001-01-01", "9999-12-31T23:59")]
    for path in ("", "timeline"):
        for key, text in bad:
            answer = site.get(f"{path}?{urlencode({key: text})}")
            assert answer.status == 400
            assert f"{key}: " in answer.text
        answer = site.get(f"{path}?rnage=1h")
        assert (answer.status, "Unknown key &#39;rnage&#39;" in answer.text) == (400, True)
        for query in ("range=10ms", "range=3650d&until=1990-01-01", "range=3650d&until=2999-12-31T23:59"):
            assert site.get(f"{path}?{query}").status == 200


@given(WINDOWS)
def test_a_link_and_the_form_name_the_window_that_is_shown(window):
    assert windows.parse_window(windows.query_for(window), 0) == pytest.approx(window, abs=0.002, rel=0)
    typed = windows.parse_window({"range": show_duration(window.seconds)}, 0)
    assert typed.seconds == pytest.approx(window.seconds, rel=0.1)


@given(WINDOWS)
def test_round_times_cover_the_window_in_few_steps(window):
    times = windows.round_times(window, 72)
    assert times[0] - 1e-6 <= window.start < window.end <= times[-1] + 1e-6
    assert len(times) <= 75
    assert 1 <= len(windows.ticks(window)) <= 8
