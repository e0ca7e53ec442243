"""Files from the Hugging Face Hub: from the cache if they are there, and without long retries if the Hub is not."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from diptych.configs.errors import UserError
from diptych.engine.store.weights.base import DownloadFailed

ANSWER_SECONDS = 10


def cached(repository: str, filename: str) -> Path | None:
    name, _, revision = repository.partition("@")
    known = huggingface_hub.try_to_load_from_cache(name, filename, revision=revision or None)
    return Path(known) if isinstance(known, str) else None


def fetch(repository: str, filename: str) -> Path | None:
    """The file on this machine, or None if the repository has no such file. `repository` may end in `@REVISION`."""
    name, _, revision = repository.partition("@")
    try:
        huggingface_hub.utils.validate_repo_id(name)
    except HFValidationError:
        raise UserError(
            f"'{name}' is not the name of a model on the Hugging Face Hub, such as facebook/dinov2-small. "
            "Give a folder's path without hf: before it."
        ) from None
    known = huggingface_hub.try_to_load_from_cache(name, filename, revision=revision or None)
    if known is not None:
        return Path(known) if isinstance(known, str) else None  # the cache also remembers what does not exist
    try:
        _check_reachable(huggingface_hub.hf_hub_url(name, filename, revision=revision or None))
        return Path(huggingface_hub.hf_hub_download(name, filename, revision=revision or None))
    except Exception as error:  # the client has many kinds, and changes them between versions
        if _is_absent_file(error):
            return None
        raise download_failed(repository, error) from error


def _check_reachable(url: str) -> None:
    """One try. The download itself would retry for minutes where there is no network."""
    try:
        huggingface_hub.get_hf_file_metadata(url, timeout=ANSWER_SECONDS)
    except Exception as error:
        if not _is_absent_file(error):  # which the download finds out again, and notes in the cache
            raise


def _is_absent_file(error: Exception) -> bool:
    return isinstance(error, EntryNotFoundError) and not isinstance(error, FileNotFoundError)  # that one is offline


def download_failed(name: str, error: Exception) -> DownloadFailed:
    if isinstance(error, GatedRepoError):
        return DownloadFailed(
            f"Could not fetch {name}: it is gated. Accept its licence on its page on the Hugging Face Hub, "
            "and log in with: hf auth login"
        )
    if isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
        return DownloadFailed(
            f"Could not fetch {name}: the Hugging Face Hub has no such model, or it is private. "
            "Check the name, or log in with: hf auth login"
        )
    first_line = str(error).strip().partition("\n")[0]
    return DownloadFailed(
        f"Could not fetch {name} ({type(error).__name__}: {first_line}). Without a network, download its folder "
        "from the Hugging Face Hub elsewhere and give that folder's path."
    )
