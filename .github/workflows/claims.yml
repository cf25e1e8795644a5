name: claims

# No pull_request trigger: a fork's code must never reach a self-hosted runner.
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
    inputs:
      model:
        description: A hub name, or NAME@REVISION
        default: meta-llama/Llama-3.1-8B
        required: true
      save_baseline:
        description: Record the verdicts as the model's baseline, to commit to reports/baselines
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  claims:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 240
    env:
      # The model and the device are named, so a broken driver is an error and never a pass on a small model.
      MODEL: ${{ inputs.model || 'meta-llama/Llama-3.1-8B' }}
    steps:
      - uses: actions/checkout@v6
      - run: make setup
      - name: Check the claims
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          # The runner keeps its tool cache between jobs, and checkout does not clean it.
          STORE: ${{ runner.tool_cache }}/graphicl-store
          SAVE_BASELINE: ${{ inputs.save_baseline && 'yes' || '' }}
        run: >-
          .venv/bin/pytest claims -m gpu "--model=$MODEL" --device=cuda --profile=paper "--store=$STORE"
          --require=behaviour.learns-graph --junitxml=reports/runs/junit.xml
          ${SAVE_BASELINE:+--save-baseline "--baseline=new-baseline/${MODEL//\//--}.paper.json"}
      - name: Write the verdicts to the job summary
        if: ${{ !cancelled() }}
        run: |
          shopt -s nullglob
          for report in reports/runs/*/report.md; do sed '/^!\[/d' "$report" >> "$GITHUB_STEP_SUMMARY"; done
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: report
          path: reports/runs
      - uses: actions/upload-artifact@v6
        if: ${{ inputs.save_baseline }}
        with:
          name: baseline
          path: new-baseline
