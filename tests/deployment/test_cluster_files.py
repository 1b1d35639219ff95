import re

import boto3
import pytest
from moto import mock_aws
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.tags import TAG_RAY_NODE_KIND

from tests.deployment.cluster_files import REPOSITORY, load_cluster_file
from trident.cluster.nodes import ScalingConfig, parse_scaling_config

FILES = ["cluster.yaml", "cluster/on-premises.yaml"]
REGION = "us-east-1"
SSH_SOURCE = "203.0.113.7/32"


@pytest.mark.parametrize("name", FILES)
def test_cluster_file_is_valid_and_secure(name):
    config = prepare_config(load_cluster_file(name, {}))
    validate_config(config)
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert not any("pip install" in command for command in config["head_setup_commands"])


@pytest.mark.parametrize("name", FILES)
def test_cluster_file_mounts_installation_inputs(name):
    mounted = set(load_cluster_file(name, {})["file_mounts"].values())
    assert mounted >= {"trident", "cluster", "pyproject.toml", "constraints.txt", "README.md"}
    assert ".python-version" in mounted
    assert [path for path in mounted if not (REPOSITORY / path).exists()] == []


def test_on_premises_file_declares_static_workers():
    config = prepare_config(load_cluster_file("cluster/on-premises.yaml", {}))
    assert parse_scaling_config(config) == ScalingConfig(static_worker_count=2)


@pytest.fixture(scope="module")
def aws(tmp_path_factory):
    """cluster.yaml, filled in from the stack in a moto account, and bootstrapped."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.delenv("AWS_ENDPOINT_URL", raising=False)
        with mock_aws():
            outputs = create_stack()
            values = {"BUCKET": "Bucket", "ami-IMAGE": "Image", "sg-GROUP": "SecurityGroup"}
            config = prepare_config(
                load_cluster_file("cluster.yaml", {k: outputs[v] for k, v in values.items()})
            )
            config = AWSNodeProvider.fillout_available_node_types_resources(config)
            validate_config(config)
            yield AWSNodeProvider.bootstrap_config(config)


def create_stack():
    image = boto3.client("ec2", REGION).describe_images()["Images"][0]["ImageId"]
    boto3.client("ssm", REGION).put_parameter(Name="/image", Value=image, Type="String")
    template = (REPOSITORY / "cluster/aws-account.yaml").read_text()
    stacks = boto3.client("cloudformation", REGION)
    stacks.create_stack(
        StackName="trident-sweep",
        TemplateBody=re.sub(r"/aws/service/\S+", "/image", template),  # moto lacks this parameter
        Capabilities=["CAPABILITY_NAMED_IAM"],
        Parameters=[{"ParameterKey": "SshFrom", "ParameterValue": SSH_SOURCE}],
    )
    outputs = stacks.describe_stacks()["Stacks"][0]["Outputs"]
    return {output["OutputKey"]: output["OutputValue"] for output in outputs}


def create_instance(config, node_type):
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    node_config = config["available_node_types"][node_type]["node_config"]
    (instance,) = provider.create_node(node_config, {TAG_RAY_NODE_KIND: node_type}, 1)
    assert provider.non_terminated_nodes({TAG_RAY_NODE_KIND: node_type}) == [instance]
    return boto3.resource("ec2", REGION).Instance(instance)


def test_aws_head_is_on_demand(aws):
    head = create_instance(aws, "head")
    assert head.instance_lifecycle is None
    assert head.iam_instance_profile["Arn"].endswith("/trident-sweep-head")


def test_aws_workers_are_encrypted_spot_instances(aws):
    worker = create_instance(aws, "gpu")
    assert worker.instance_lifecycle == "spot"
    assert worker.iam_instance_profile["Arn"].endswith("/trident-sweep-worker")
    assert [(volume.size, volume.encrypted) for volume in worker.volumes.all()] == [(400, True)]


def test_aws_opens_only_ssh_to_given_address(aws):
    groups = boto3.client("ec2", REGION).describe_security_groups()["SecurityGroups"]
    rules = [rule for group in groups for rule in group["IpPermissions"]]
    open_ports = [
        (rule["FromPort"], ip_range["CidrIp"]) for rule in rules for ip_range in rule["IpRanges"]
    ]
    assert open_ports == [(22, SSH_SOURCE)]


def test_aws_file_declares_startable_gpus(aws):
    scaling_config = parse_scaling_config(aws)
    assert [(resources["GPU"], count) for resources, count in scaling_config.worker_types] == [
        (1, 8)
    ]
    assert aws["available_node_types"]["gpu"]["min_workers"] == 0
