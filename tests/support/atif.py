"""Harbor's own judgement of trajectories."""

import json
import os
import subprocess
from pathlib import Path

from support.programs import require

_VALIDATE = """
import json, sys
from harbor.utils.trajectory_validator import TrajectoryValidator

validator = TrajectoryValidator()
errors = []
for trajectory in json.load(sys.stdin.buffer):
    errors.append([] if validator.validate(trajectory) else list(validator.get_errors()))
print(json.dumps(errors))
"""


def atif_errors(trajectories, home):
    """A list of errors for each trajectory. Harbor imports slowly, so pass many at once."""
    python = Path(require("harbor")).resolve().with_name("python")
    env = {
        "PATH": os.defpath,
        "HOME": str(home),
        "HARBOR_TELEMETRY": "0",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    strict_json = json.dumps(trajectories, allow_nan=False, ensure_ascii=False).encode()
    return json.loads(
        subprocess.check_output([python, "-c", _VALIDATE], input=strict_json, env=env)
    )
