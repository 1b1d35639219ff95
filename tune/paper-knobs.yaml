# Search only the hyperparameters that the paper tuned. A file's space replaces the default one.
#   python tune/sweep.py --dataset cgqa --config tune/paper-knobs.yaml
trials: 48
space:
  smoothing: {low: 0.0, high: 0.3}
  global_features: {low: 1, high: 8}
  local_features: {low: 2, high: 16}
  weight_comp: {low: 0.25, high: 2.0, log: true}
  weight_ortho: {low: 0.01, high: 1.0, log: true}
  weight_pri: {low: 0.05, high: 2.0, log: true}
