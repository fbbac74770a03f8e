# For task=match: one encoder, with a head for each system's principal eigenfunctions.
method: principal
hidden: [20, 20]
rounds: 24 # The maximum number of epochs.
progress: true
