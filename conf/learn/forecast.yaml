# One system: features on which a linear operator forecasts the state. See docs/learning.md.
method: forecast
hidden: [48, 48]
outputs: 22
horizon: 10 # Steps of the linear forecast in the loss.
optimizer: auto # Or adam, or lbfgs.
rounds: 30 # The maximum number of epochs.
progress: true
