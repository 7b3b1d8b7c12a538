# The paper's Table 2, on ADE20K.
setup: [100-50, 50-50, 100-10]
method:
  - ilt
  - mib
  - plop
  - ssul
  - rcil
  - alife
  - prelearn
  - ssul:memory=300
  - alife:memory=1000
  - prelearn:memory=300
  - joint
seeds: 3
report: true
