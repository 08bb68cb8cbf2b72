# SPDX-License-Identifier: Apache-2.0
# Builds the wheels and the source distribution. For a release it also uploads them to PyPI, by
# trusted publishing. docs/internals/packaging.md has the steps for a maintainer.
name: publish

on:
  release:
    types: [published]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - name: Install the headers and protoc, which cibuildwheel copies into its container
        shell: bash -el {0}
        run: >-
          micromamba create --yes --override-channels --channel conda-forge
          --prefix "$PWD/build/wheels/libraries" --file packaging/libraries.txt
      - run: python -m pip install --upgrade pip && python -m pip install --group cibuildwheel
      - run: python -m cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v5
        with:
          name: dist-${{ matrix.runner }}
          path: dist/

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - name: Check that the release's tag names this version
        if: github.event_name == 'release'
        run: ls "dist/tensorlease-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v5
        with:
          name: dist-source
          path: dist/

  publish:
    if: github.event_name == 'release'
    needs: [wheels, sdist]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: dist-*
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
