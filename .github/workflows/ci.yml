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
          - { os: ubuntu-24.04, build: auto, command: .ci/run }
          # Apple silicon: MLX's source, and then Apple's wheel as a Mac without Xcode gets it.
          - { os: macos-15, build: auto, command: scripts/test && scripts/examples }
          - { os: macos-15, build: wheel, command: scripts/test && scripts/examples }
    env:
      MLX_RS_BUILD: ${{ matrix.build }}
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
          key: ${{ matrix.os }}-${{ matrix.build }}-${{ hashFiles('vendor/**', 'mlx-sys/shim/**', 'mlx-sys/build/**', 'scripts/semver') }}
          restore-keys: ${{ matrix.os }}-${{ matrix.build }}-
      - run: ${{ matrix.command }}
      - run: scripts/mlx doctor
