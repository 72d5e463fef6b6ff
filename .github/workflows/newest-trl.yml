name: Newest TRL

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest-trl:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      # A release that we would leave untouched has to fail the job.
      PATCHER_STRICT: "1"
      MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/cpu-torch
      - name: Install the newest TRL, with the newest libraries that it takes
        run: CUDAARCHS=90 .venv/bin/pip install --quiet trl peft aiohttp httpx requests .
      - run: .venv/bin/grpo-patcher doctor
      - run: .venv/bin/grpo-patcher diff
      - name: Compare with stock TRL, with LoRA
        run: .venv/bin/grpo-patcher verify "$MODEL" --generate | tee report.txt
        shell: bash
      - name: Require every feature to have run
        run: if grep -E '^  [a-z]+ +off' report.txt; then exit 1; fi
      - name: Compare with stock TRL, with all weights trained and a KL penalty
        run: .venv/bin/grpo-patcher verify "$MODEL" --lora-rank 0 --batch-size 1 --set beta=0.04 --set temperature=0.8
