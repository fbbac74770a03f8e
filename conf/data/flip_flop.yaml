# The units of a recurrent network that is trained to hold the last pulse on each input.
_target_: deepkoop.systems.flip_flop.simulate_flip_flop
unit_count: 48
input_count: 2
runs: 300
steps: 40
