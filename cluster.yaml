# A sweep on AWS: a CPU head, and spot GPU workers that scale from zero. See docs/cluster.md.
#
#   ray up cluster.yaml
#   ray exec cluster.yaml 'trident-detached sweep --dataset cgqa'
#
# Change only the lines marked EDIT. cluster/aws-account.yaml creates and prints the first three.

cluster_name: trident-sweep
auth_mode: token
idle_timeout_minutes: 5
upscaling_speed: 100 # start all of a sweep's workers at once

setup_commands:
  - >-
    dpkg -s python3.14-venv python3.14-dev >/dev/null 2>&1 || (sudo apt-get update &&
    sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3.14-venv python3.14-dev)
  - bash ~/trident-sweep/cluster/setup.sh TRIDENT_STORAGE=s3://BUCKET/trident # EDIT: Bucket

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # it runs the driver, and no trials
    node_config:
      <<: &common_node_config
        ImageId: ami-IMAGE # EDIT: Image
        SecurityGroupIds: [sg-GROUP] # EDIT: SecurityGroup
        MetadataOptions: { HttpTokens: required }
        BlockDeviceMappings:
          - DeviceName: /dev/sda1 # holds the feature cache: 46 GB for C-GQA, 110 GB for VAW
            Ebs: { VolumeSize: 400, VolumeType: gp3, Throughput: 750, Encrypted: true }
      InstanceType: m6i.2xlarge
      IamInstanceProfile: { Name: trident-sweep-head }
  gpu:
    min_workers: 0
    max_workers: &max_workers 8 # EDIT: the maximum GPU node count, within the spot quota
    resources: {} # read from the instance type
    node_config:
      <<: *common_node_config
      InstanceType: g6e.4xlarge # EDIT: this has one 48 GB L40S and 128 GiB of memory
      InstanceMarketOptions: { MarketType: spot }
      IamInstanceProfile: { Name: trident-sweep-worker }
max_workers: *max_workers

provider:
  type: aws
  region: us-east-1 # EDIT: where the stack is
  cache_stopped_nodes: false # `ray down` leaves no disks to pay for

auth:
  ssh_user: ubuntu

# Listed individually: mounting `.` would hash the whole .venv and copy any secrets in the checkout.
file_mounts:
  ~/trident-sweep/trident: trident
  ~/trident-sweep/tune: tune
  ~/trident-sweep/cluster: cluster
  ~/trident-sweep/pyproject.toml: pyproject.toml
  ~/trident-sweep/constraints.txt: constraints.txt
  ~/trident-sweep/.python-version: .python-version
  ~/trident-sweep/README.md: README.md
rsync_exclude: [__pycache__]

head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
