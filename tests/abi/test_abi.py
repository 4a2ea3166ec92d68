"""Holds muon.h and libmuon.so to the ABI's rules. Uses only the standard library."""

import os
import re
import subprocess
import unittest

import header

HEADER = header.CURRENT
CODE = header.without_comments(HEADER.read_text())
FUNCTIONS = set(header.functions(CODE))
STRUCTS = header.structs(CODE)
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wpadded", "-Wshadow", "-Wundef", "-Werror"]


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class Compiles(unittest.TestCase):
    """With the compiler in $COMPILER."""

    def complaints(self, standard, source):
        is_cpp = "++" in standard
        flags = ["-xc++", "-Wold-style-cast"] if is_cpp else ["-xc", "-Wstrict-prototypes"]
        command = [os.environ["COMPILER"], *flags, *STRICT, f"-std={standard}", "-fsyntax-only"]
        result = subprocess.run(
            [*command, f"-I{HEADER.parent}", "-"],
            input=source,
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(result.returncode != 0, "error" in result.stderr, result.stderr)
        return result.stderr

    def test_the_header_compiles_cleanly_twice_over_with_no_implicit_padding(self):
        # Clang reports padding only in a struct whose layout it needs.
        uses = "".join(f"extern char size_of_{name}[sizeof({name})];\n" for name in STRUCTS)
        for standard in ("c99", "c17", "c++11", "c++20"):
            with self.subTest(standard):
                self.assertEqual(self.complaints(standard, "#include <muon.h>\n" * 2 + uses), "")

    def test_these_flags_catch_padding_inside_and_at_the_end(self):
        for fields in ("int a; double b;", "double a; int b;"):
            source = f"struct s {{ {fields} }}; extern char size[sizeof(struct s)];"
            self.assertIn("padd", self.complaints("c99", source))


class Header(unittest.TestCase):
    def test_it_includes_only_stddef_and_stdint(self):
        self.assertEqual(re.findall(r"#include (\S+)", CODE), ["<stddef.h>", "<stdint.h>"])

    def test_it_uses_no_type_whose_size_or_passing_varies(self):
        varying = r"\b(?:bool|_Bool|int|long|short|unsigned|union)\b|\.\.\.|: *\d+;|typedef enum"
        self.assertEqual(re.findall(varying, CODE), [])
        by_value = rf"(?:[(,;{{]|MUON_API)\s*(?:const )?(?:{'|'.join(STRUCTS)}) \w+"
        self.assertEqual(re.findall(by_value, CODE), [])

    def test_every_enumerator_has_an_explicit_value(self):
        enums = re.findall(r"enum \w+ \{(.*?)\}", CODE, re.DOTALL)
        self.assertTrue(enums)
        for enumerator in ",".join(enums).split(","):
            self.assertRegex(enumerator.strip(), r"^MUON_\w+ = -?\d+$")

    def test_every_struct_starts_with_its_size(self):
        self.assertIn("muon_tensor", STRUCTS)
        for name, fields in STRUCTS.items():
            self.assertEqual(fields.split(";")[0].strip(), "uint32_t struct_size", name)

    def test_every_struct_that_a_caller_fills_has_an_init_function(self):
        without = {name for name in STRUCTS if f"{name}_init" not in FUNCTIONS}
        self.assertEqual(without, {"muon_exchange", "muon_message"})


class Library(unittest.TestCase):
    """The shared library in $LIBRARY."""

    def symbols(self, which):
        lines = output(os.environ["NM"], "--dynamic", which, os.environ["LIBRARY"]).splitlines()
        # An absolute symbol is the name of a version.
        return [line.split()[-1] for line in lines if line.split()[-2] != "A"]

    def dynamic_entries(self, tag):
        section = output(os.environ["READELF"], "--dynamic", os.environ["LIBRARY"])
        return re.findall(rf"\({tag}\).*\[(.*)\]", section)

    def test_it_exports_the_declared_functions_and_nothing_else(self):
        exported = {symbol.split("@")[0] for symbol in self.symbols("--defined-only")}
        self.assertEqual(exported, FUNCTIONS)

    def test_every_export_has_a_version(self):
        for symbol in self.symbols("--defined-only"):
            self.assertRegex(symbol, r"@@MUON_\d+\.\d+$")

    def test_only_the_functions_of_a_release_have_its_version(self):
        for frozen in header.RELEASES:
            version = frozen.name.replace("version-", "@@MUON_")
            released = set(header.functions((frozen / "muon.h").read_text()))
            stamped = {
                s.split("@")[0] for s in self.symbols("--defined-only") if s.endswith(version)
            }
            self.assertEqual(stamped - released, set(), "these need a new block in muon.map")

    def test_its_soname_is_1(self):
        self.assertEqual(self.dynamic_entries("SONAME"), ["libmuon.so.1"])

    def test_it_needs_only_the_c_and_cpp_runtimes(self):
        runtime = r"^(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|c\+\+|c\+\+abi)|ld-linux.*)\.so"
        needed = self.dynamic_entries("NEEDED")
        self.assertTrue(needed)
        for library in needed:
            self.assertRegex(library, runtime)
        self.assertEqual(self.dynamic_entries("(?:RPATH|RUNPATH)"), [])

    def test_it_cannot_end_the_host_take_its_signals_or_open_a_socket(self):
        imported = {symbol.split("@")[0] for symbol in self.symbols("--undefined-only")}
        self.assertIn("dlopen", imported)
        forbidden = {
            "abort",
            "exit",
            "_exit",
            "_Exit",
            "quick_exit",
            "signal",
            "sigaction",
            "socket",
        }
        self.assertEqual(imported & forbidden, set())


if __name__ == "__main__":
    unittest.main()
