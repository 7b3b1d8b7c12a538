# The paper's Figure 8, on VOC: how fast a new class is learned from each initialisation.
setup: 19-1
method:
  - prelearn:init=random
  - prelearn:init=mib
  - prelearn
holdout: true
scored: epoch
report: true
