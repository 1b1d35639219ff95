# A grid search. No config is tried twice, so the search ends after these six have run in full.
#   python tune/sweep.py --dataset demo --config tune/grid.yaml --out runs/grid
trials: 100
prune: false
space:
  lr: [2e-4, 1e-3, 3e-3]
  standardize_words: [false, true]
