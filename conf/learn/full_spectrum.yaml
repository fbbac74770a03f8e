# For task=match task.method=full_spectrum: the matching paper's shared dictionary for both systems.
method: full_spectrum
hidden: [16, 16, 16]
outputs: 5
similarity: 0 # The weight of the similarity step (Eq. 130); the paper's is 100.
rounds: 30 # The maximum number of epochs.
progress: true
