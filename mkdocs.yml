site_name: safeexec
site_description: Run JAX code on any executor, correctly and compiled once
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Quick start: index.md
  - Data and control: control.md
  - Seeing what happens: monitoring.md
  - Back ends: backends.md
  - Integrations: integrations.md
  - What a task sees: state.md
  - How it works: how-it-works.md
  - Circuits: circuits.md
  - Circuits' speed and memory: circuit-speed.md
  - quimb's TNOptimizer: tnoptimizer.md
  - Sweeping circuits: sweep.md
  - Storing functions: storing.md
  - Troubleshooting: troubleshooting.md
  - Limits: limits.md
  - Benchmarks: benchmarks.md
  - Glossary: glossary.md
  - API reference: api.md
  - Development: development.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
