"""Runs a script with AVX2 forced on our kernels and on all of torch's: benchmarks/avx2.py benchmarks/op.py"""

import os
import subprocess
import sys

FORCED = {
    "FOVEAL_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}

if __name__ == "__main__":
    sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], env=os.environ | FORCED))
