# Makes and tries the release files for each architecture. A tag such as v1.2.3 also drafts a release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: deploy/release/build dist
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: ls "dist/postern-${GITHUB_REF_NAME#v}-$(uname -m)-linux.tar.gz"
      - name: Install each file and run it
        run: |
          sudo apt-get install -qy debian-archive-keyring
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          sudo tests/recipes/artifacts dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: built
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          mkdir dist
          for folder in built/*; do
            (cd "$folder" && sha256sum --check --quiet SHA256SUMS && rm SHA256SUMS)
            cp "$folder"/* dist
          done
          cd dist
          sha256sum -- * >../SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "See CHANGELOG.md." -- * ../SHA256SUMS
