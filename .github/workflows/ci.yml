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
        include:
          - { os: ubuntu-24.04, command: .ci/run }
          # Apple silicon
          - { os: macos-15, command: scripts/test }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          # scripts/semver reads the first release from the history.
          fetch-depth: 0
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/mlx-rs
            ~/Library/Caches/mlx-rs
            ~/.cache/huggingface
            target/semver-checks-*
          key: ${{ matrix.os }}-${{ hashFiles('vendor/**', 'mlx-sys/shim/**', 'mlx-sys/build/**', 'scripts/semver') }}
          restore-keys: ${{ matrix.os }}-
      - run: ${{ matrix.command }}
      - run: scripts/mlx doctor
