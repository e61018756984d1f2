name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      # On macOS this is bash 3.2, as users have it.
      - run: /bin/bash scripts/test
      # These runners have Metal, though too little of it to time.
      - if: ${{ runner.os == 'macOS' && !cancelled() }}
        run: /bin/bash scripts/check-gpu kernels calibration
