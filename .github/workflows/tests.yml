name: Tests

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        python: ["3.12", "3.15"] # Slicer's version and the latest. The panel tests always run on 3.12.
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - name: Lint and all tests
        if: runner.os == 'Linux'
        run: .ci/run
      - name: Software OpenGL, for the slices that the panel tests render
        if: runner.os == 'Windows'
        uses: pyvista/setup-headless-display-action@v5
      - name: All tests
        if: runner.os != 'Linux'
        run: python Testing/run.py
        env:
          PYTHONUTF8: "1" # The tests write their tables in the default encoding.
