"""The benchmarks of `./dev bench`: MeshMuon beside its peers."""
