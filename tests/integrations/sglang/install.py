"""Installs SGLang into the folder that is named. Run this with vLLM's venv, which has its other needs.

SGLang's own requirements are for GPUs, so they are left out.
"""

import subprocess
import sys
from pathlib import Path

PACKAGES = """sglang==1.0.1 torchvision==0.28.0 distro easydict gguf meteorjson orjson scipy soundfile xxhash
    zstandard ipython asttokens executing ipython-pygments-lexers jedi matplotlib-inline parso pexpect
    prompt-toolkit ptyprocess pure-eval stack-data traitlets wcwidth"""

(folder,) = sys.argv[1:]
options = ["--quiet", "--no-deps", "--no-compile", "--upgrade", "--target", folder]
subprocess.run([sys.executable, "-m", "pip", "install", *options, *PACKAGES.split()], check=True)
# This module describes torchvision's compiled operators, which don't load into a torch for the CPU.
Path(folder, "torchvision/_meta_registrations.py").write_text("")
