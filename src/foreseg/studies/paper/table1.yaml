# The paper's Table 1, on VOC.
setup: [19-1, 15-5, 15-1, 10-1]
method:
  - ilt
  - mib
  - plop
  - sdr
  - ssul
  - rcil
  - alife
  - prelearn
  - recall
  - ssul:memory=100
  - alife:memory=1000
  - prelearn:memory=100
  - joint
only_with: {recall: replay}
seeds: 3
report: true
