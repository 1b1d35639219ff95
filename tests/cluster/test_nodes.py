import pytest

from trident.cluster.nodes import Node, Nodes, ScalingConfig, count_node_slots

ONE_GPU = {"CPU": 1, "GPU": 1}


@pytest.mark.parametrize(
    ("gpus", "available", "expected"),
    [(0.4, {"CPU": 9, "GPU": 3}, 6), (0.1, {"CPU": 4, "GPU": 1}, 4), (1, {"CPU": 4}, 0)],
)
def test_fractional_gpu_does_not_span_gpus(gpus, available, expected):
    assert count_node_slots({"CPU": 1, "GPU": gpus}, available) == expected


def test_max_slots_include_startable_workers(monkeypatch):
    nodes = Nodes(joined=True)
    worker_types = (({"CPU": 16, "GPU": 1}, 8), ({"CPU": 48, "GPU": 4}, 1))
    nodes.scaling_config = ScalingConfig(worker_types, max_workers=3)
    monkeypatch.setattr(nodes, "list_alive", lambda refresh=False: [Node("id", "head", {}, True)])
    assert nodes.has_gpus()
    assert (nodes.count_slots(ONE_GPU), nodes.count_max_slots(ONE_GPU)) == (0, 4 + 1 + 1)
