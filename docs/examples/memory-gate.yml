# For a repository that has export.py, and graphopt as the submodule third_party/graphopt.
name: memory gate
on: pull_request

jobs:
  gate:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - name: Install graphopt
        run: |
          third_party/graphopt/scripts/demo
          python3 -m venv .venv
          .venv/bin/pip install './third_party/graphopt[torch]'
          echo "$PWD/.venv/bin" >>"$GITHUB_PATH"
      - name: Check memory, time and results
        run: |
          python export.py
          graphopt --passes='fit{budget=32MiB}' step.json small.json --report=report.html
          graphopt diff step.json small.json --max-peak=32MiB --max-overhead=60% --format=markdown >>"$GITHUB_STEP_SUMMARY"
          graphopt verify step.json small.json --run
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: memory report
          path: report.html
