"""The torch.compile backend. Each script's scenarios share one launch of torchrun."""

from pathlib import Path

import pytest
from torch_ranks import launch

HERE = Path(__file__).parent


@pytest.mark.parametrize(("script", "ranks"), [("collective_ranks.py", 3), ("llama_ranks.py", 2)])
def test_scenarios(script, ranks):
    assert launch(HERE / script, ranks=ranks).count("all scenarios passed") == ranks
