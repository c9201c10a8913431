"""A supervisor of the release imports its pruning code on first use, which may be after an upgrade."""

from harness import until


def test_a_supervisor_survives_its_first_sweep_after_an_upgrade(make_installed, url):
    pool = make_installed(url=url)
    pool.configure("lease = 2\n")
    pool.start(workers=1)
    before = {process.pid for process in pool.processes()}
    [log] = (pool / ".ptaskd").glob("*.log")
    pool.install_today()
    pool.write("seq 100000")  # so much output goes to files, which the supervisor sweeps
    until(lambda: "prunes nothing until you run 'ptaskd reload'" in log.read_text())
    pool.write("true")
    pool.reach(2, "succeeded")
    assert [(task["state"], task["attempts"]) for task in pool.listed()] == [("succeeded", 1)] * 2
    assert before <= {process.pid for process in pool.processes()}
    pool.run("reload")
