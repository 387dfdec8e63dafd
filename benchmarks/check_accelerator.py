"""Check the passes on one GPU or NPU, and print the results as Markdown. It downloads nothing."""

import sys

try:
    from accelerator.runner import main
except ModuleNotFoundError as error:
    sys.exit(f'{error}. Install torch for your device, then: {sys.executable} -m pip install ".[demo]"')

if __name__ == "__main__":
    sys.exit(main(__doc__))
