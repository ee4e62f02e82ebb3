name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

# A new push to a pull request cancels its run. A run on main that has begun is left to finish.
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      compiles: ${{ steps.matrix.outputs.compiles }}
      gpu: ${{ steps.matrix.outputs.gpu }}
    steps:
      - uses: actions/checkout@v5
      - id: matrix
        run: python3 -m ci.matrix >> "$GITHUB_OUTPUT"

  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements-dev.txt
      - run: .ci/run

  oldest-python:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.10"
          cache: pip
          cache-dependency-path: packages/*/pyproject.toml
      - run: pip install ./packages/* ./shared
      - run: python examples/demo.py

  actionlint:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
      - run: go run github.com/rhysd/actionlint/cmd/actionlint@v1.7.12

  compiles:
    needs: plan
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.compiles) }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements-dev.txt
      - uses: actions/cache@v4
        with:
          path: .nox
          key: triton-${{ matrix.triton }}-${{ hashFiles('ci/gpus.py', 'requirements-dev.txt') }}
      - run: python3 bootstrap.py setup
      - run: .venv/bin/nox -s "every_row(${{ matrix.package }}, ${{ matrix.triton }})"

  gpu:
    # Without runners the jobs would wait for a day, so they are off until the repository's variable GPU_RUNNERS is true.
    # A pull request from a fork must not run its code on these machines.
    if: >-
      vars.GPU_RUNNERS == 'true' &&
      (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    needs: plan
    runs-on: [self-hosted, linux, "${{ matrix.runner }}"]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.gpu) }}
    steps:
      - uses: actions/checkout@v5
        with:
          clean: false  # Keeps .venv, which is several GB.
      - run: git clean -ffdx --exclude=/.venv
      - run: python3 bootstrap.py setup
      - run: .venv/bin/nox -s "gpu(${{ matrix.package }})" "soak(${{ matrix.package }})"
      - if: github.event_name != 'pull_request'
        run: .venv/bin/nox -s "properties(${{ matrix.package }})" "memcheck(${{ matrix.package }})"
