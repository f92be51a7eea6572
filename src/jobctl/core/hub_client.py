"""Asks the hub through huggingface_hub, in a process of its own that has the job's variables.

The library reads its token, endpoint and proxy as it is imported, so only a new process sees what the job will.
Each line of input is an address, and each line of output the JSON of its answer.
"""

import base64
import json
import sys
import urllib.parse
from typing import Any

_TIMEOUT_S = 3
_DENIALS = {
    "GatedRepoError": "GatedRepo",
    "RepositoryNotFoundError": "RepoNotFound",
    "RevisionNotFoundError": "RevisionNotFound",
}


def answer(address: str) -> dict[str, Any]:
    """One of: content, is_missing, denied, status, silence."""
    from huggingface_hub import constants, errors, utils  # core loads without it

    url = f"{constants.ENDPOINT}/{urllib.parse.quote(address, safe='/%')}"
    try:
        response = utils.get_session().get(
            url, headers=utils.build_hf_headers(), timeout=_TIMEOUT_S, follow_redirects=True
        )
    except Exception as error:
        return {"silence": str(error) or type(error).__name__}
    try:
        utils.hf_raise_for_status(response)
    except errors.EntryNotFoundError:
        return {"is_missing": True}
    except errors.HfHubHTTPError as error:
        denial = _DENIALS.get(type(error).__name__)
        if denial:
            return {"denied": denial}
        return {"status": response.status_code}
    return {"content": base64.b64encode(response.content).decode()}


def main() -> int:
    for line in sys.stdin:
        print(json.dumps(answer(line.strip())), flush=True)
    return 0


if __name__ == "__main__":
    main()
