# With forward-backward consistency (Azencot, Erichson, Lin and Mahoney, 2020).
defaults: [autoencoder, _self_]
consistency: 0.1
