"""report_data.json: what the report shows beyond metrics.jsonl, kept so that it can be drawn without the data."""

import json
from pathlib import Path
from typing import Any

from diptych.configs.errors import UserError
from diptych.utils.files import atomic_write

FILE_NAME = "report_data.json"
FORMAT_VERSION = 1


def save(run_dir: Path, content: dict[str, Any]) -> None:
    with atomic_write(run_dir / FILE_NAME) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **content}).encode())


def load(run_dir: Path) -> dict[str, Any]:
    """Empty for a run that was killed before it could write any."""
    path = run_dir / FILE_NAME
    try:
        content = json.loads(path.read_bytes())
        newer = content["format_version"] > FORMAT_VERSION
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. Delete it to draw the report without pictures.") from error
    if newer:
        raise UserError(f"{path} has format version {content['format_version']}, from a newer Diptych. Upgrade.")
    return content
