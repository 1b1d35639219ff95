# A sweep on on-premises machines, over SSH. See docs/cluster.md.
#
#   ray up cluster/on-premises.yaml
#   ray exec cluster/on-premises.yaml 'trident-detached sweep --dataset cgqa'
#
# Change only the lines marked EDIT, and run both from the repository's root.

cluster_name: trident-sweep
auth_mode: token

provider:
  type: local
  head_ip: HEAD_ADDRESS # EDIT
  worker_ips: [WORKER_ADDRESS, ANOTHER_WORKER_ADDRESS] # EDIT

auth:
  ssh_user: USER # EDIT
  ssh_private_key: ~/.ssh/trident_sweep # EDIT: a dedicated key, because Ray copies it to the head

setup_commands:
  # Add PYTHON=/path/to/python3.14 to choose the interpreter, VENV=/path to use an existing
  # environment, or TRIDENT_HOME=/path to keep the feature cache on another local disk.
  - bash ~/trident-sweep/cluster/setup.sh TRIDENT_STORAGE=/shared/trident # EDIT: a directory or s3://

file_mounts:
  ~/trident-sweep/trident: trident
  ~/trident-sweep/tune: tune
  ~/trident-sweep/cluster: cluster
  ~/trident-sweep/pyproject.toml: pyproject.toml
  ~/trident-sweep/constraints.txt: constraints.txt
  ~/trident-sweep/.python-version: .python-version
  ~/trident-sweep/README.md: README.md
rsync_exclude: [__pycache__]

head_start_ray_commands:
  - ray stop
  # Autoscaler v2 counts the head toward min_workers, so one worker would never join.
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
