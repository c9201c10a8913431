"""A change waits until other hosts have given back their reserved tasks. A command says so on stderr."""

from harness import WAIT_LIMIT


def test_command_names_the_host_that_it_waits_for(host, server, url):
    away, desk = host("away", lease=3600), host("desk", workers=0)
    away.run("stop")
    task = desk.submit("true")
    server.sql("UPDATE hosts SET seen_at = extract(epoch FROM now()), lease = 3600", url)
    server.sql(f"UPDATE reservations SET tasks = '[{task}]' WHERE host = 'away'", url)
    with desk.spawn("pause") as pause:
        try:
            assert pause.stderr.readline().startswith(b"ptaskd: waiting for host away ")
        finally:
            server.sql("UPDATE reservations SET tasks = '[]'", url)
        assert pause.wait(WAIT_LIMIT) == 0
