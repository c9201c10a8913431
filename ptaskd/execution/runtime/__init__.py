"""The code that runs inside a callee, under an interpreter that need not have ptaskd. Begin with `server`.

`callee.py` loads this package from its source, under another name. So its modules import each other relatively, and
import nothing else of ptaskd.
"""
