"""A real terminal for tests: a tmux server of the test's own, with one shell in it."""

import os
import shutil
import subprocess
import tempfile

from harness import require, until

SHELLS = {"bash": ["bash", "--norc"], "dash": ["dash"], "zsh": ["zsh", "-f"], "fish": ["fish", "--private"]}


class Terminal:
    def __init__(self, pool, shell="bash"):
        tmux = require(shutil.which("tmux"), "tmux")
        require(shutil.which(shell), shell)
        self._home = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # short, for the socket's sake
        self._tmux = [tmux, "-u", "-f", os.devnull, "-S", f"{self._home.name}/socket"]
        env = {name: value for name, value in pool.env.items() if not name.startswith(("XDG_", "LC_", "NO_COLOR"))}
        self._env = env | {"HOME": self._home.name, "LANG": "C.UTF-8", "PS1": "$ "}
        os.makedirs(f"{self._home.name}/.local/share/fish/generated_completions")  # or fish would read all manuals
        self.tmux("new-session", "-d", "-x", 80, "-y", 24, "-c", pool.directory, "env", *SHELLS[shell])

    def tmux(self, *arguments):
        return subprocess.check_output([*self._tmux, *map(str, arguments)], env=self._env, text=True)

    def type(self, text, *keys):
        self.tmux("send-keys", "-l", "--", text)
        self.press(*keys)

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def screen(self, *flags):
        return self.tmux("capture-pane", "-p", *flags)

    def expect(self, *wanted):
        """The screen, once it shows all of `wanted`."""

        def shown():
            screen = self.screen()
            return all(each in screen for each in wanted) and screen

        try:
            return until(shown)
        except AssertionError:
            raise AssertionError(f"{wanted} is not on the screen:\n{self.screen()}") from None

    def close(self):
        self.tmux("kill-server")
        self._home.cleanup()
