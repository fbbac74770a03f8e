# A trainable matrix.
_target_: deepkoop.LinearOperator
