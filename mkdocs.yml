site_name: safeexec
site_description: Run JAX code on any executor, correctly and compiled once
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Quick start: index.md
  - How it works: how-it-works.md
  - Back ends: backends.md
  - Integrations: integrations.md
  - quimb's TNOptimizer: tnoptimizer.md
  - Sweeping circuits: sweep.md
  - Storing functions: storing.md
  - Troubleshooting: troubleshooting.md
  - Limits: limits.md
  - Benchmarks: benchmarks.md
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
