import json
import os
import subprocess
import sys

import pytest

from tests.end_to_end.server import ROOT


def test_no_feature_compiles_a_kernel_when_it_is_first_used(tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.serve.runner.first_use", tmp_path]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"})

    counts, missed = zip(*map(json.loads, output.splitlines()), strict=True)

    assert min(counts) > 30
    assert missed == ([], [], [])
