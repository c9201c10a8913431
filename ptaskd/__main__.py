"""The `ptaskd` command, and `python -m ptaskd`."""

import gc


def main() -> None:
    """Imports make many objects and no garbage, so the collector is spared them. A command turns it on again."""
    gc.disable()
    from ptaskd.cli.main import main as run

    try:
        run()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
