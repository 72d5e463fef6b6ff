name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/cpu-torch
      - name: Install nvcc
        # The runner has no CUDA toolkit, and the tests compile the kernels. These are the build's own requirements.
        run: |
          grep -o 'nvidia-[a-z-]*==[0-9.*]*' pyproject.toml > "$RUNNER_TEMP/nvcc.txt"
          python -m pip install --quiet --target "$RUNNER_TEMP/cuda" --requirement "$RUNNER_TEMP/nvcc.txt"
          echo "$RUNNER_TEMP/cuda/nvidia/cu13/bin" >> "$GITHUB_PATH"
      - run: .ci/run
