name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
          UV_TORCH_BACKEND: cpu

  gpu:
    # Set the repository variable once a runner exists. Code from forks never reaches that runner.
    if: >-
      vars.HAS_GPU_RUNNER == 'true' &&
      (github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        environment: [gpu, gpu-rtx]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install tox
      - run: tox -e ${{ matrix.environment }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.environment }}
          path: |
            build/*.json
            onnx-artifacts/*/remedy.py
            onnx-artifacts/*/redrawn/
