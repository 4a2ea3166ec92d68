# A user's first step. Prints the library's version and path.
using Libdl
using MeshMuon

model = (weight = zeros(Float32, 1, 2),)
step!(Optimizer(model), model, (weight = Float32[3 4],))

# A single row has one singular value, which starts at 1.
value = foldl((x, _) -> 3.4445x - 4.775x^3 + 2.0315x^5, 1:5; init = 1.0)
isapprox(model.weight, -0.02value * [0.6 0.8]; atol = 1e-5) || error("wrong: $(model.weight)")
println(MeshMuon.library_version(), " ", only(filter(contains("libmuon.so"), dllist())))
