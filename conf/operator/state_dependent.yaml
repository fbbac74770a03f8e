# Eigenvalues that depend on the state (Lusch, Kutz and Brunton, 2018).
_target_: deepkoop.StateDependentOperator
complex_pairs: 1
real_count: 0
hidden: [32]
