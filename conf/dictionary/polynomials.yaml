_target_: deepkoop.Polynomials
degree: 7
interactions: null # The maximum number of states in one product.
constant: true
state: true
