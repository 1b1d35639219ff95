# As many trials of the default space as fit in ten hours, ranked by harmonic mean, with more
# confirmation runs and the ablations.
#   python tune/sweep.py --dataset mit-states --config tune/overnight.yaml
hours: 10
objective: hm
confirm_top: 4
confirm_seeds: 5
ablate: true
