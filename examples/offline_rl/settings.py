"""Applies the command line's changes to the YAML settings, and keeps the result with the run."""

import sys
from pathlib import Path

import yaml


def load(out):
    return yaml.safe_load((out / "config.yaml").read_text())


def main(config, out, changes):
    settings = yaml.safe_load(config.read_text())
    for change in changes:
        name, _, value = change.partition("=")
        section, _, key = name.partition(".")
        if key not in settings.get(section, {}):
            sys.exit(f"{config} has no setting {name}")
        try:
            settings[section][key] = type(settings[section][key])(value)
        except ValueError:
            sys.exit(f"{name} takes a value like {settings[section][key]}, not {value!r}")
    out.mkdir(parents=True, exist_ok=True)
    (out / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
