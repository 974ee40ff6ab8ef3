"""The script that the model's interpreter starts. That interpreter may not have ortserve installed."""

import importlib
import importlib.util
import sys
from pathlib import Path

# Under a name of its own, so that none of its modules hides one of the model's.
_PACKAGE = "_ortserve"


def _main() -> None:
    folder = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    spec = importlib.util.spec_from_file_location(_PACKAGE, folder / "__init__.py")
    assert spec is not None
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{_PACKAGE}.instance").main(int(sys.argv.pop()))


if __name__ == "__main__":
    _main()
