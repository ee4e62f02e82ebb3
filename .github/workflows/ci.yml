name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      compiles: ${{ steps.matrix.outputs.compiles }}
      gpu: ${{ steps.matrix.outputs.gpu }}
    steps:
      - uses: actions/checkout@v5
      - id: matrix
        run: python3 -m ci.matrix >> "$GITHUB_OUTPUT"

  cpu:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - run: .ci/run

  actionlint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - run: go run github.com/rhysd/actionlint/cmd/actionlint@v1.7.12

  compiles:
    needs: plan
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.compiles) }}
    steps:
      - uses: actions/checkout@v5
      - run: python3 bootstrap.py setup
      - run: .venv/bin/nox -s "every_row(${{ matrix.package }}, ${{ matrix.triton }})"

  gpu:
    # A pull request from a fork must not run its code on these machines.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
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
