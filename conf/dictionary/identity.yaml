_target_: deepkoop.Identity
constant: true
state: true
