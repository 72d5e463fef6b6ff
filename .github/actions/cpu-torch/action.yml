name: CPU torch
description: Puts the CPU build of the pinned torch in .venv. From PyPI, pip would take gigabytes of CUDA libraries.
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    - shell: bash
      run: |
        python -m venv .venv
        .venv/bin/pip install --quiet --no-deps --index-url https://download.pytorch.org/whl/cpu \
          "$(grep '^torch==' requirements/dev.txt)"
