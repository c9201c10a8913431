"""Commands and pools work alike under every locale, and tasks get the environment as it was given."""

import json
import subprocess

import pytest

NO_UTF8_MODE = {"PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


@pytest.fixture(params=["ascii streams", "ascii", "latin-1"])
def locale(request, pool, tmp_path):
    variables = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    if request.param == "ascii":
        variables = {"LC_ALL": "C"} | NO_UTF8_MODE
    if request.param == "latin-1":
        made = subprocess.run(f"localedef -i en_US -f ISO-8859-1 {tmp_path}/latin", shell=True, capture_output=True)
        if made.returncode:
            pytest.skip("the sources of locales are missing")
        variables = {"LC_ALL": "latin", "LOCPATH": str(tmp_path)} | NO_UTF8_MODE
    pool.env |= variables
    return variables


def test_commands_take_and_show_any_text(pool, locale):
    pool.start()
    pool.submit("--name", "été", "echo 日本語")
    pool.finish(json.dumps({"command": "echo $WORD", "name": "名前", "env": {"WORD": "語"}}))
    assert pool.run("logs", "--all").stdout == "日本語\n語\n"
    assert "echo 日本語" in pool.run("list", "--name", "été").stdout
    assert "名前" in pool.run("show", 2).stdout
    assert "'é'" in pool.run("pause", "é", code=2).stderr
    assert "▁" in pool.run("top").stdout


def test_an_accented_handler_works_before_and_after_a_reload(pool, locale):
    pool.configure("handler = 'echo é'")
    pool.start()
    pool.finish("à")
    pool.run("reload")
    pool.finish("ü")
    assert pool.run("logs", "--all").stdout == "é à\né ü\n"


def test_tasks_get_the_locale_as_it_was_given(pool, locale):
    pool.env.pop("LC_CTYPE", None)
    pool.start()
    pool.finish("env")
    pool.run("submit", "--wait", "env")
    for task in (1, 2):
        found = dict(line.partition("=")[::2] for line in pool.stdout(task).splitlines())
        for name in ("LC_ALL", "LC_CTYPE", "PYTHONUTF8", "PYTHONIOENCODING"):
            assert found.get(name) == pool.env.get(name)
