"""The safetensors package opens a checkpoint's files. Usage: test_safetensors.py TEST_PROGRAM."""

import os
import pathlib
import re
import subprocess
import sys
import tempfile
import unittest

import safetensors.torch
import torch

MANUAL = pathlib.Path(__file__).parents[2] / "docs" / "checkpoints.md"
SHAPES = {'größe "1"': (5, 3), "half": (3, 3), "bias": (7,)}
OFFSETS = {"weight": 0, "momentum": 64, "variance": 96}


class Sample(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.folder = pathlib.Path(scratch.name)
        environment = {**os.environ, "MUON_SAVE_SAMPLE": scratch.name}
        command = [sys.argv[1], "--gtest_filter=Samples.TheFirst*", "--gtest_brief"]
        subprocess.run(command, env=environment, check=True)

    def test_the_files_load_whole_and_hold_each_element_once(self):
        tensors = {}
        files = sorted(self.folder.glob("*.safetensors"))
        for file in files:
            tensors |= safetensors.torch.load_file(file)
        del tensors["__checksums__"]
        self.assertEqual(len(files), 2)
        self.assertEqual(sum(tensor.numel() for tensor in tensors.values()), 2 * 15 + 2 * 9 + 3 * 7)
        self.assertEqual(tensors["half/weight[2:3,0:3]"].dtype, torch.bfloat16)
        self.assertEqual(tensors["half/momentum[0:2,0:3]"].dtype, torch.float16)

    def test_the_manuals_reader_rebuilds_the_tensors(self):
        reader = {}
        exec(re.search(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[1], reader)
        for name, shape in SHAPES.items():
            for role in ["weight", "momentum"] + (["variance"] if name == "bias" else []):
                expected = torch.arange(torch.Size(shape).numel()).reshape(shape) + OFFSETS[role]
                actual = reader["read_tensor"](self.folder, name, role)
                self.assertEqual(actual.tolist(), expected.tolist(), (name, role))


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
