_target_: deepkoop.tasks.match.run_task
name: match
# Point correspondences: a file, or a list of rows, each with the source's states and then the
# target's. If the target is simulated through a known map, the source's states are enough. For
# delays and images, {source: [[run, sample], ...], target: [...]} indexes corresponding samples.
# With null, the map is one of many conjugacies.
pins: null
method: principal # Or full_spectrum, the matching paper's Theorem 3, which needs a dictionary.
polish: true # Allow Gauss-Newton refinement on the conjugacy residual.
rescale_time: false # Allow one constant ratio between the time units.
relative_error: false # Score a known map as the matching paper does, not in standard deviations.
