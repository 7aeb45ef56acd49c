import sys
from types import ModuleType

import pytest

from pipeline.tracking.internals import install_request_parsers


def test_missing_scoring_server_parser_emits_warning(monkeypatch):
    server = ModuleType("scoring_server")
    server.infer_and_parse_data = original_parser = object()
    monkeypatch.setitem(sys.modules, "mlflow.pyfunc.scoring_server", server)

    with pytest.warns(RuntimeWarning, match=r"no `scoring_server\.parse_csv_input`.*Use `pipeline serve`"):
        install_request_parsers([])

    assert server.infer_and_parse_data is not original_parser
