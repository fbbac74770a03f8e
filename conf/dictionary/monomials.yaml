_target_: deepkoop.Monomials
degree: 3
interactions: null # The maximum number of states in one product.
constant: true
state: true
