"""A pool of the release gets its first schedule in the reload that upgrades it."""

from harness import until


def test_reload_brings_the_first_schedule(make_installed):
    pool = make_installed()
    pool.start(workers=1)
    pool.install_today()
    with open(pool / "ptaskd.toml", "a") as settings:
        settings.write("\n[schedules.job]\nevery = '200ms'\ncommand = 'touch ran'\n")
    assert "no schedules" in pool.run("schedules").stderr
    pool.run("reload")
    until((pool / "ran").exists)
