# These have the names and the fields of Flux's layers.
struct Chain
    layers::Any
end
struct Embedding
    weight::Any
end
struct Conv
    weight::Any
end

"The parameters of a small Lux transformer."
lux_model(seed) = (
    embed=(weight=noise(seed, 4, 9),),
    block=(norm=(bias=noise(seed + 1, 4, 1), scale=noise(seed + 2, 4, 1)),
           image_norm=(scale=noise(seed + 3, 3, 2, 1),),
           output=(dense=(weight=noise(seed + 4, 6, 4), bias=noise(seed + 5, 6)),)),
    head=(weight=noise(seed + 6, 9, 6),),
)

"The paths whose step is Muon's. Every other one must be that of Optimisers.jl's Adam."
function paths_on_muon(rule; start=lux_model(1), gradient=lux_model(10))
    _, model = update(setup(rule, start), start, gradient)
    _, by_adam = update(setup(Optimisers.Adam(0.001), start), start, gradient)
    on_muon = String[]
    for (path, before) in Optimisers.trainables(start; path=true)
        at(tree) = Optimisers.getkeypath(tree, path)
        isapprox(at(model) - before, at(by_adam) - before; rtol=1e-3) && continue
        @test close_to(at(model), reference_muon(before, [at(gradient)]))
        push!(on_muon, join(path.keys, '.'))
    end
    return on_muon
end

@testset "Lux's (n, 1) LayerNorm scale follows AdamW, and an embedding on Muon is remarked" begin
    found = @test_logs (:warn, r"embed.weight, head.weight to Muon") paths_on_muon(MuonRule())
    @test found == ["embed.weight", "block.output.dense.weight", "head.weight"]
    @test Optimisers.init(MuonRule(), ones(Float32, 4, 1)).group === :adamw
end

@testset "a layer with one input or one output follows Muon, unless a route says otherwise" begin
    model(seed) = (first=(weight=noise(seed, 5, 1),), last=(weight=noise(seed + 1, 1, 5),))
    on_muon(rule) = paths_on_muon(rule; start=model(1), gradient=model(10))
    found = @test_logs (:warn, r"first.weight, last.weight to Muon") on_muon(MuonRule())
    @test found == ["first.weight", "last.weight"]
    @test on_muon(MuonRule(route=MeshMuon.route)) == []
    @test on_muon(OptimiserChain(OptimiserChain(MuonRule()))) == ["last.weight"]
end

@testset "the usual route leaves Muon the hidden matrices, in $(nameof(typeof(rule)))" for rule in let
    inner = MuonRule(route=MeshMuon.route)
    chain = OptimiserChain(Optimisers.ClipGrad(100), inner)
    (inner, chain, Optimisers.MixedPrecision(chain))
end
    @test (@test_logs paths_on_muon(rule)) == ["block.output.dense.weight"]
end

@testset "a route of the caller's sees each path" begin
    route(path, array, layer) = startswith(path, "head.") ? :muon : :adamw
    @test paths_on_muon(MuonRule(; route)) == ["head.weight"]
end

@testset "Flux's layers are known by their types, and a tied array stays one leaf" begin
    table = noise(1, 4, 9)
    model = Chain((Layer(table', nothing), Conv(noise(2, 3, 2, 24)), Embedding(table), Layer(noise(3, 5, 4), false)))
    state = setup(MuonRule(route=MeshMuon.route), model)
    @test state.layers[1].weight.parent === state.layers[3].weight
    @test [state.layers[i].weight.state.group for i in 2:4] == [:muon, :adamw, :muon]

    adjust!(state, 1.0)
    gradient = noise(4, 3, 2, 24)
    _, next = update(state, model, (layers=(nothing, (weight=gradient,), nothing, nothing),))
    @test close_to(reshape(next.layers[2].weight - model.layers[2].weight, 6, 24),
                   -2 * reference_orthogonal(reshape(gradient, 6, 24)))
end

@testset "a route that cannot be honoured is refused" begin
    model, usual = lux_model(1), MuonRule(route=MeshMuon.route)
    @test_throws "route gave true for embed.weight" setup(MuonRule(route=Returns(true)), model)
    @test_throws "not both" MuonRule(route=MeshMuon.route, use_muon=isempty)
    @test_throws "needs the model's paths" setup(OptimiserChain(OptimiserChain(usual)), model)
end
