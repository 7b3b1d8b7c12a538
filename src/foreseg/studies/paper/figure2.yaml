# The paper's Figure 2, on VOC: how well the features fit old and new classes.
setup: 15-5
method: [mib, rcil, prelearn, joint]
holdout: true
scored: epoch
report: true
