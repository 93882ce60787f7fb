name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  everything:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: debian:bookworm # `make intel` fetches Intel's compiler from the Debian mirror that apt names
      options: --init --shm-size 2g
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates g++ git make python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: .ci/run

  # The system and the Python that the install guide and the Dockerfile use.
  ubuntu:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - run: sudo apt-get update && sudo apt-get install --yes g++ make python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: make test
