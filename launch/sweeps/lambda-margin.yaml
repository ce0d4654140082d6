# The triplet weight λ, and a margin for each of GreyReID's four losses.
search:
  loss.triplet_weight: {log_uniform: [0.2, 5]}
  loss.margin.rgb: {uniform: [0.05, 0.8]}
  loss.margin.grey: {uniform: [0.05, 0.8]}
  loss.margin.joint: {uniform: [0.05, 0.8]}
  loss.margin.global: {uniform: [0.05, 0.8]}
