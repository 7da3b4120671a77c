import json
import logging
import os
from unittest import mock

import pytest

from sglang_gdn_cache.cli import main


@pytest.fixture
def as_a_process_of_its_own(monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def doctor(capsys, as_a_process_of_its_own):
    """Runs the command, and returns the findings of each status by subject."""

    def run(*launch):
        status = main(["doctor", "--json", *(["--", *map(str, launch)] if launch else [])])
        report = json.loads(capsys.readouterr().out)
        found = {"ok": {}, "warning": {}, "problem": {}}
        for finding in report["findings"]:
            found[finding["status"]][finding["subject"]] = finding["detail"]
        assert (status, report["ok"]) == ((1, False) if found["problem"] else (0, True))
        return found

    return run
