# A nightly audit under GitHub Actions. Save it as .github/workflows/audit.yml, and set the repository's secrets.
# To bless, start it by hand ("Run workflow") and give a reason.
name: audit

on:
  schedule:
    - cron: "30 2 * * *"
  workflow_dispatch:
    inputs:
      reason:
        description: Bless this run, for this reason. Leave it empty to only check.
        type: string

permissions:
  contents: read

concurrency: audit

jobs:
  audit:
    # Baselines are kept by device model. Hosted runners come with several CPU models, and each needs a blessing.
    runs-on: self-hosted
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install .
      - name: Audit
        shell: bash
        env:
          MLFLOW_TRACKING_URI: ${{ secrets.MLFLOW_TRACKING_URI }}
          MLFLOW_TRACKING_TOKEN: ${{ secrets.MLFLOW_TRACKING_TOKEN }}
          REASON: ${{ inputs.reason }}
        run: >-
          reprotrack audit conf/audit/nightly.yaml --junit junit.xml --markdown "$GITHUB_STEP_SUMMARY"
          ${REASON:+--bless --reason "$REASON"}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: audit
          include-hidden-files: true
          path: |
            junit.xml
            .reprotrack/audits
            .reprotrack/runs
