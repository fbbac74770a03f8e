_target_: deepkoop.ThinPlate
centers: 100 # The number of centers, or a list of points.
width: null # In the data's units; by default it follows the centers' spacing.
placement: farthest # Or kmeans, or grid.
constant: true
state: true
