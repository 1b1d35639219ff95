"""A fake node provider that fails with AWS's quota error until the quota file exists."""

from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException

QUOTA_ERROR = "MaxSpotInstanceCountExceeded"


class QuotaLimitedProvider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, node_config, *arguments):
        if not Path(node_config["quota"]).exists():
            raise NodeLaunchException(QUOTA_ERROR, "Max spot instance count exceeded", None)
        super().create_node_with_resources_and_labels(node_config, *arguments)
