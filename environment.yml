# conda env create -f environment.yml && conda activate opstudy && make report PYTHON=python
#
# Not for Gaudi: its plug-in, habana_frameworks, comes only from Intel's installer or container, together with
# its own torch. docs/devices.md has the commands.
name: opstudy
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.10,<3.15
  - pytorch-cpu>=2.5  # pytorch-gpu for CUDA
  - cloudpickle>=3.1.2
  - filelock
  - ipykernel
  - jinja2
  - jupyterlab>=4
  - make
  - matplotlib-base>=3.10
  - nbconvert-core>=7.16.5
  - numba>=0.60
  - numpy
  - nvidia-ml-py
  - openpyxl
  - pandas>=2.2
  - papermill>=2.6
  - pip
  - psutil
  - pyarrow>=16
  - python-xxhash
  - scipy
  - seaborn-base>=0.13
  - threadpoolctl
  - tqdm
  - pip:
      - chardet>=7.8  # conda-forge's can be older, and then takes padding for UTF-16
