name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo bash .ci/install-tools
      - run: python dev.py example
      # The real models may not be redistributed, so the tests that need them skip here.
      - run: python dev.py test
