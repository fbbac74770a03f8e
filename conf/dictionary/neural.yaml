_target_: deepkoop.Neural
outputs: 22
hidden: [48, 48]
constant: true
state: true
