import json
import sys

import pytest
from prefect import get_client

from databases import PASSWORD, execute_sql, read_frame, write_frame
from factories import make_linear_frame
from pipeline.config.loading import load_settings
from pipeline.errors import InputError
from pipeline.flows.deployments import build_deployments
from pipeline.flows.monitor import monitor
from pipeline.flows.score import score
from pipeline.flows.train import train
from pipeline.tracking.registry import load_version
from pipeline.utils.uris import get_secret_variables
from processes import run_command

CONFIG = """
source = "{url}"
table = "sales"
target = "y"
families = "sklearn"
baselines = "linear"
[score]
query = "SELECT size, kind FROM listings"
output_table = "scores"
if_exists = "append"
[monitor]
table = "scores"
"""


def test_one_config_trains_scores_and_monitors_in_postgresql(client, prefect_api, postgres, home, tmp_path):
    write_frame(postgres, "sales", make_linear_frame())
    write_frame(postgres, "listings", make_linear_frame(seed=1))
    (tmp_path / "job.toml").write_text(CONFIG.format(url=postgres))
    settings = load_settings(tmp_path / "job.toml")
    training, scoring, monitoring = (deployment.parameters for deployment in build_deployments(settings))
    assert train(**training).promoted and score(**scoring) == 300
    assert (read_frame(postgres, "scores").prediction - make_linear_frame(seed=1).y).abs().mean() < 0.6
    assert monitor(**monitoring)["verdict"].startswith("No drift in 300 rows")

    execute_sql(postgres, "DROP TABLE sales")
    with pytest.raises(InputError, match="Table 'sales' not found"):
        train(**training)
    assert load_version("sales").version == 1
    runs = client.search_runs([client.get_experiment_by_name("sales").experiment_id], "status = 'FINISHED'")
    inputs = [entry.dataset for run in runs for entry in client.get_run(run.info.run_id).inputs.dataset_inputs]
    assert sorted(json.loads(entry.source)["table"] or "" for entry in inputs) == ["", "sales", "scores"]

    with get_client(sync_client=True) as prefect:
        assert PASSWORD not in str([training, scoring, monitoring, prefect.read_flow_runs()])
    assert not [path for path in home.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]
    script = f"from pipeline.utils.uris import resolve_credentials as r; print(r({scoring['output']!r}))"
    assert run_command(sys.executable, "-c", script, **get_secret_variables()).stdout.strip() == postgres
