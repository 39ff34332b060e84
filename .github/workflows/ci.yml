name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
        python: ["3.11"]
        include:
          - { system: ubuntu-24.04, python: "3.14" }
    runs-on: ${{ matrix.system }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.system == 'ubuntu-24.04'
        run: sudo bash .ci/install-tools
      - run: python dev.py example
      # The real models may not be redistributed, so the tests that need them skip here.
      - run: python dev.py test

  lowest-versions:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    env:
      UV_SYSTEM_PYTHON: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install uv
      - run: uv pip install --resolution lowest-direct --requirements pyproject.toml --all-extras
      # Some tests call ONNX Runtime's quantizer, which in older versions imports SymPy.
      - run: uv pip install --constraints constraints.txt hypothesis pytest pytest-xdist sympy
      - run: uv pip install --no-deps --editable .
      - run: pytest --numprocesses auto --dist loadgroup
