site_name: rollhouse
site_description: Reinforcement-learning environments and agents on one batched tensor engine
site_dir: build/site
use_directory_urls: false  # so that the pages also open from disk
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# Nothing is loaded from another host: hence no web fonts, no repo_url and no Mermaid.
theme:
  name: material
  font: false
  icon: {logo: material/home-variant}
  features: [navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

hooks: [scripts/docs_site.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            extensions: [scripts/docs_site.py]
            filters: public
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            line_length: 100

nav:
  - Home: index.md
  - Tutorials:
      - quick-start.md
      - policies.md
      - extending.md
      - from-sb3.md
  - How-to guides:
      - training.md
      - objects.md
      - networks.md
      - gpu.md
      - clusters.md
      - evaluation.md
      - report.md
      - exporting.md
      - simulators.md
      - standard-benchmarks.md
      - exports.md
      - wrappers.md
      - datasets.md
      - demonstrations.md
      - dqn.md
      - language-models.md
      - trust.md
  - Envs:
      - envs.md
      - LangRearrange:
          - rearrange.md
          - rearrange-splits.md
          - text-env.md
          - rearrange-camera.md
          - task-files.md
          - rearrange-policies.md
          - rearrange-open.md
          - habitat.md
      - classic-envs.md
      - team-envs.md
      - safe-envs.md
  - Methods:
      - methods.md
      - results.md
      - Train one agent: [agents.md, gva.md, llarp.md]
      - Train a team: [hasac.md, mazero.md]
      - Keep a cost limit: [safedreamer.md, llcp.md, scod.md]
      - Design a reward: [motif.md, judges.md, finetuning-probe.md, bilevel.md]
      - Model the dynamics: [world-models.md, dpnets.md, hard-constraint-moe.md]
      - Read goals and scenes: [recat.md, c3.md, lgpl.md]
      - Withstand noise and attacks: [disturbances.md, pac-fno.md, atop.md, good-at.md, fps.md]
      - Improve or audit data: [evol-instruct.md, density-pruning.md, train-test-similarity.md, watermark.md, space.md]
      - Generate or compress images: [diffusion.md, scalecrafter.md, dreamcraft3d.md, fsar.md, idempotent-codec.md]
      - Tune hyperparameters: [tuning.md, decoupled-bo.md, quick-tune.md, swap-nas.md]
      - Learn several tasks: [merging.md, forgetting.md]
      - Distribute training: [fedsarsa.md, compression.md, zero-bubble.md]
  - Reference:
      - commands.md
      - Python API: [api/core.md, api/envs.md, api/language-models.md, api/methods.md]
      - formats.md
      - benchmarks.md
      - intervals.md
      - architecture.md
