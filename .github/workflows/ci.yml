# Tests every change, publishes the site from main, and runs the slow tests weekly.
# Once, in the repository's settings: Pages > Source > GitHub Actions.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

concurrency:
  # A scheduled or manual run takes hours, and must not hold up a push.
  group: ${{ github.workflow }}-${{ github.ref }}-${{ github.event_name }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        part: [lint test, test-tools, test-colab, test-sim, test-site, test-cluster test-package]
    runs-on: ubuntu-24.04
    # Debian, as root: the cluster tests use its Slurm, and make network namespaces.
    container:
      image: python:3.11-bookworm
      options: --init --privileged --shm-size=2g
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: git config --global --add safe.directory "$PWD"
      - run: bash .ci/run ${{ matrix.part }}
        env:
          TORCH: cpu
          # For the site's clone line and its Open in Colab buttons.
          SITE_REPOSITORY: ${{ github.server_url }}/${{ github.repository }}
      - uses: actions/upload-pages-artifact@v5
        if: matrix.part == 'test-site'
        with:
          path: docs/_build/html
      - uses: actions/upload-artifact@v7
        if: matrix.part == 'test-site'
        with:
          name: notebooks
          path: docs/_build/downloads/notebooks

  core-lessons:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # As a reader installs it: the base dependencies, at whatever versions pip picks.
      - run: python -m pip install .
      - run: everyrank doctor --course ddp_basics cifar_training object_collectives
        env:
          # A hosted Mac may report an MPS device that it can't allocate on.
          EVERYRANK_DEVICE: cpu

  oldest-torch:
    runs-on: ubuntu-24.04
    container:
      image: python:3.11-bookworm
      options: --init --shm-size=2g
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: git config --global --add safe.directory "$PWD"
      - run: sed -i 's/^torch==.*/torch==2.11.0/; s/^torchvision==.*/torchvision==0.26.0/' requirements.txt
      # Without lint, since mypy would read the older PyTorch's types.
      - run: make test test-tools test-colab TORCH=cpu
      - run: .venv/bin/python -c "import torch; assert torch.__version__.startswith('2.11.')"

  slow:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    container:
      image: python:3.11-bookworm
      options: --init --shm-size=2g
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5
      - run: git config --global --add safe.directory "$PWD"
      - run: make test-slow TORCH=cpu
      - run: .venv/bin/everyrank doctor --course

  publish:
    if: github.ref == 'refs/heads/main' && github.event_name != 'schedule'
    needs: test
    # A push and a manual run may both get here.
    concurrency: publish
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v8
        with:
          name: notebooks
          path: build/colab
      # Colab opens notebooks from a repository, but not from a site. Each run replaces the branch.
      - name: Publish the notebooks for Colab
        run: |
          export GIT_INDEX_FILE="$PWD/.git/colab-index"
          git --work-tree build/colab add --all
          commit=$(git -c user.name=CI -c user.email=ci@localhost commit-tree "$(git write-tree)" \
            -m "Publish the site's notebooks")
          git push --force origin "$commit:refs/heads/colab"
      - id: pages
        uses: actions/deploy-pages@v5
