"""muon-bench as its users run it. Its times are not judged here."""

import json
import os
import subprocess
import unittest

SMALL = ["40x24,2x7x33,1x1", "--layers", "2", "--steps", "2", "--checksum"]


def run(*arguments, launcher=()):
    command = [*launcher, os.environ["MUON_BENCH"], *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)


def report(*arguments, launcher=()):
    result = run(*arguments, "--json", launcher=launcher)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


class OneProcess(unittest.TestCase):
    def test_the_checksum_follows_the_steps_but_not_the_mesh(self):
        alone = report(*SMALL)
        sharded = report(*SMALL, "--mesh=replicate=2,shard=3", "--bucket-bytes", "999")
        self.assertEqual((alone["matrices"], alone["ranks"], sharded["ranks"]), (8, 1, 6))
        self.assertEqual(alone["checksum"], sharded["checksum"])
        self.assertNotEqual(alone["checksum"], report(*SMALL, "--warmup", "0")["checksum"])
        self.assertGreater(sharded["bytes_sent"], alone["bytes_sent"])

    def test_the_table_has_a_line_for_each_figure(self):
        lines = run(*SMALL).stdout.splitlines()
        self.assertEqual(len(lines), len(report(*SMALL)))
        self.assertTrue(any(line.startswith("median step") for line in lines))

    def test_a_plan_has_the_named_workload_and_no_steps(self):
        for workload, matrices in [("gpt2-block", 4), ("small-many", 512), ("llama3-8b", 224)]:
            plan = report(workload, "--transport", "plan", "--mesh", "shard=8")
            self.assertEqual(plan["matrices"], matrices)
            self.assertNotIn("step_seconds", plan)
        experts = report("moe", "--layers", "1", "--transport", "plan", "--mesh", "ep=8")
        self.assertEqual((experts["matrices"], experts["bytes_sent"]), (768, 0))

    def test_imbalance_is_the_busiest_rank_over_the_mean(self):
        plan = report("3x64x64", "--transport", "plan", "--mesh", "shard=2")
        self.assertAlmostEqual(plan["imbalance"], 2 / 1.5)

    def test_bad_input_is_named(self):
        for arguments, status, words in [
            (["gpt3"], 2, "'gpt3' is not gpt2-block"),
            (["0x4"], 2, "a row count is '0'"),
            (["--mesh", "shard"], 2, "as in shard=4"),
            (["--mesh", "a=65536,b=2"], 2, "the axis b"),
            (["--steps"], 2, "--steps is ''"),
            (["--precision", "fp8"], 2, "fp32, bf16, fp16"),
            (["--fast", "1"], 2, "no option --fast"),
            (["8x8", "--mesh", "a=2,a=2"], 1, "'a'"),
            (["8x8", "--mesh", "shard=2", "--max-workspace", "1"], 1, "the minimum is"),
        ]:
            with self.subTest(arguments):
                result = run(*arguments)
                self.assertEqual((result.returncode, result.stdout), (status, ""))
                self.assertIn(words, result.stderr)


class UnderMpiexec(unittest.TestCase):
    def test_one_rank_reports_and_the_weights_are_those_of_one_process(self):
        together = report(*SMALL, launcher=[os.environ["MPIEXEC"], "-n", "2"])
        self.assertEqual(together["mesh"], "shard=2")
        self.assertEqual(together["checksum"], report(*SMALL)["checksum"])


if __name__ == "__main__":
    unittest.main()
