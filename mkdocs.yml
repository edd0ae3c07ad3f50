site_name: twinrig
site_description: Hardware-in-the-loop tests for motor controllers, with a digital twin
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false # the site must work on a bench with no network
  features: [content.code.copy, navigation.footer, search.highlight]
plugins: [search]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Test a controller under faults:
      - scenarios.md
      - checks.md
      - faults.md
      - blocks.md
      - foreign.md
      - onnx.md
      - robots.md
      - running.md
      - results.md
      - validity.md
      - replay.md
      - sweeps.md
      - endurance.md
  - Bring up a bench:
      - first-hour.md
      - bench.md
      - safety.md
      - rigs.md
      - links.md
      - instruments.md
      - plants.md
      - roles.md
      - restbus.md
      - Drivers:
          - drivers/README.md
          - drivers/odrive.md
          - drivers/moteus.md
          - drivers/damiao.md
          - drivers/robstride.md
          - drivers/vesc.md
          - drivers/cia402.md
          - drivers/servos.md
          - drivers/dbc.md
          - drivers/packet.md
          - drivers/mapping.md
          - sdk.md
  - Test an actuator:
      - measure.md
      - procedures.md
  - Run tests nightly:
      - nightly.md
      - trends.md
      - firmware.md
      - unattended.md
      - labgrid.md
  - Calibrate a twin and map a policy:
      - calibration.md
      - logs.md
      - tracking.md
      - maps.md
      - tuning.md
      - transfer.md
      - crossing.md
  - Review a release:
      - release.md
      - authority.md
      - gate.md
      - ledger.md
      - bundles.md
  - Reference:
      - glossary.md
      - reference/commands.md
      - reference/scenario.md
      - reference/faults.md
      - reference/models.md
      - reference/rig.md
      - reference/drivers.md
      - reference/links.md
      - reference/analyses.md
      - reference/manifest.md
      - reference/sdk.md
      - files.md
      - performance.md
      - architecture.md
