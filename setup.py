"""Ships the .pth file that installs the rl-zoo3 hook. Everything else is in setup.cfg."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel discards build_lib and keeps what is written to its own root.
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        # Python reads .pth files in name order, and this one must follow pip's `__editable__*.pth`.
        Path(root, "sb3_dqnplus.pth").write_text("import _sb3_dqnplus_hook; _sb3_dqnplus_hook.install()\n")


setup(cmdclass={"build_py": BuildWithHook})
