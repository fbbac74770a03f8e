_target_: deepkoop.Fourier
waves: 100
width: null
constant: true
state: true
