site_name: mera
site_description: Move an agent's model calls to cheaper models, where replay proves it safe.
site_dir: build/site
use_directory_urls: false
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The built manual loads nothing from another host.
  features: [content.code.copy, navigation.footer, navigation.tabs]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Home:
      - index.md
      - Results and limits: overview.md
      - changelog.md
  - Tutorial: tutorial.md
  - How-to:
      - Bring your traffic:
          - how-to/ingest-logs.md
          - how-to/connect-your-agent.md
          - how-to/record-an-agent.md
          - how-to/redact-and-forget.md
      - Get a better verdict:
          - how-to/check-and-grade.md
          - how-to/grade-with-true-labels.md
          - how-to/use-a-hosted-model.md
          - how-to/ask-the-teacher.md
      - Release and watch:
          - how-to/release-a-version.md
          - how-to/roll-back.md
          - how-to/write-safety-rules.md
          - how-to/edit-a-prompt.md
          - how-to/use-the-dashboard.md
          - how-to/use-mlflow.md
      - Run it for a team:
          - how-to/schedule-cycles.md
          - how-to/serve-a-student.md
          - how-to/run-the-stack.md
          - how-to/store-and-back-up.md
  - Concepts:
      - From a log to a saving:
          - concepts/traces.md
          - concepts/cycle.md
          - concepts/gate.md
          - concepts/gateway.md
      - How a version answers:
          - concepts/tiers.md
          - concepts/experiences.md
          - concepts/encoder.md
          - concepts/router.md
      - Training the decoder:
          - concepts/skills.md
          - concepts/learning.md
          - concepts/grpo.md
          - concepts/speed.md
      - Agents in environments:
          - concepts/programs.md
          - concepts/chain.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/python.md
      - reference/formats.md
      - reference/apis.md
      - reference/report.md
      - reference/benchmarks.md
  - Contributing:
      - contributing/development.md
      - contributing/architecture.md
