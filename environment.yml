# All that `pip install .` needs, for machines without root. See docs/installing.md.
name: commfuse
channels:
  - conda-forge
  - nodefaults
dependencies:
  - c-compiler
  - cli11>=2.1
  - cmake>=3.25
  - cxx-compiler
  - eigen>=3.4
  - lld=22
  - llvmdev=22
  - mlir=22
  - ninja
  - nlohmann_json>=3.11
  - onednn=*=omp*
  - pip
  - python=3.12
  # LLVM's CMake package links these.
  - libxml2-devel
  - zlib
  - zstd
