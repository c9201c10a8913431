"""The `ptaskd` command, and `python -m ptaskd`."""

import gc


def main() -> None:
    """Until a command begins, Ctrl-C simply ends the process, and the collector is off: imports make no garbage."""
    try:
        import signal

        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    gc.disable()
    from ptaskd.cli.main import main as run

    try:
        run()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
