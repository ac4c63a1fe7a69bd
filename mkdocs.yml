site_name: actorkit
site_description: Supervised, durable actors for AI agents and their tools
use_directory_urls: false # So that the pages can be opened without a server.
exclude_docs: "*.py"
not_in_nav: /repository/
hooks: [docs/repository_pages.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      primary: teal
      scheme: slate

markdown_extensions:
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false, warn_missing_types: false }
            extensions: [docs/constructors.py]
            filters: ["!^_"]
            inherited_members: true
            line_length: 80
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Actors and tools:
          - guides/actors.md
          - guides/message-patterns.md
          - guides/supervision.md
          - guides/tools.md
          - guides/pipelines.md
          - guides/schedules.md
          - guides/synchronous-code.md
      - Agents:
          - guides/agents.md
          - guides/models.md
          - guides/chat.md
          - guides/middleware.md
          - guides/budgets.md
          - guides/teams.md
          - guides/coding-agents.md
          - guides/mcp.md
          - guides/memory.md
          - guides/learning.md
      - Production:
          - guides/durability.md
          - guides/changing-code.md
          - guides/deploying.md
          - guides/cluster.md
          - guides/erasing.md
      - Testing and debugging:
          - guides/testing.md
          - guides/debugging.md
          - guides/replay.md
          - guides/opentelemetry.md
      - Other frameworks and protocols:
          - guides/pydantic-ai.md
          - guides/openai-agents.md
          - guides/langgraph.md
          - guides/other-frameworks.md
          - guides/ag-ui.md
          - guides/mcp-server.md
      - Coming from elsewhere:
          - guides/from-langgraph.md
          - guides/from-pykka.md
          - guides/from-erlang.md
  - Concepts:
      - concepts/turns.md
      - concepts/supervision.md
      - concepts/re-runs.md
      - concepts/deadlocks.md
      - concepts/simulator.md
      - concepts/glossary.md
  - Reference:
      - reference/index.md
      - Python:
          - reference/actorkit.md
          - reference/agents.md
          - reference/memory.md
          - reference/schedule.md
          - reference/cluster.md
          - reference/trace.md
          - reference/testing.md
          - reference/integrations.md
          - reference/supervisors.md
          - reference/mailboxes.md
      - Commands and formats:
          - reference/command-line.md
          - reference/events.md
          - reference/traces.md
          - reference/stored-types.md
          - reference/store.md
  - Project:
      - upgrading.md
      - performance.md
      - architecture.md
