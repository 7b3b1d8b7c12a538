# The paper's Table 3, on VOC: the baseline, and then one more part of the method at a time.
setup: [15-1, 15-5]
method:
  - baseline
  - prelearn:affinity=false:init=mib
  - prelearn:init=mib
  - prelearn
report: true
