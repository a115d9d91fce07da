# A GitHub workflow that splits a spec over three machines, and gates on the merged report.
name: gradients
on: [push, pull_request]
permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix: {shard: [1, 2, 3]}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with: {python-version: "3.12"}
      - run: pip install -r requirements-dev.txt
      - run: gradcheck-doctor run gradcheck.yaml --shard ${{ matrix.shard }}/3 --json shard-${{ matrix.shard }}.json
        continue-on-error: true   # the gate job decides
      - uses: actions/upload-artifact@v7
        with: {name: "shard-${{ matrix.shard }}", path: "shard-*.json"}

  gate:
    needs: check
    if: always()
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with: {python-version: "3.12"}
      - run: pip install -r requirements-dev.txt
      - uses: actions/download-artifact@v8
        with: {pattern: "shard-*", merge-multiple: true}
      - run: gradcheck-doctor report shard-*.json --markdown "$GITHUB_STEP_SUMMARY"
