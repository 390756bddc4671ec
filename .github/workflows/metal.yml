# Runs the whole suite on Metal, and then a real Qwen through the product. Each macOS version has
# its own Metal language version. The runners' GPU is virtual, so this says little of speed.
name: Metal

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: metal-${{ github.ref }}
  cancel-in-progress: true

jobs:
  mac:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26, xcode-27] # The last is macOS 27.
    runs-on: ${{ matrix.os }}
    timeout-minutes: 180
    env:
      MLX_QNEXT_TEST_BACKEND: metal # A test fails if any other backend is in use.
      PYTHON: python
    # A step runs even after a failure, so that one run shows all that is wrong.
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: The tests that need neither torch nor the hub
        timeout-minutes: 45
        run: make test
        env:
          HF_HUB_OFFLINE: "1"
          PYTEST_ADDOPTS: --junitxml=report/test.xml
      - name: The other tests
        if: ${{ !cancelled() }}
        timeout-minutes: 75
        run: make test-slow
        env:
          PYTEST_ADDOPTS: --junitxml=report/test-slow.xml
          PYTEST_XDIST_AUTO_NUM_WORKERS: "2" # Each may load torch, and a runner has 7 GB.
      - name: Qwen3.5-0.8B through convert, transformers, doctor, chat, serve and bench
        if: ${{ !cancelled() }}
        timeout-minutes: 50
        run: .venv/bin/python scripts/check_real_model.py Qwen/Qwen3.5-0.8B report
      - name: Show the report
        if: ${{ !cancelled() && hashFiles('report/report.md') != '' }}
        run: cat report/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: report-${{ matrix.os }}
          path: report
