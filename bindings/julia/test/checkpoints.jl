@testset "saved on two ranks, resumed on one: the bits of the unbroken run" begin
    path = joinpath(mktempdir(), "étape \"2\"")
    on_ranks((; dp=2)) do mesh
        local optimizer = Optimizer(by_rows, small_model(1); mesh)
        local model = shard(optimizer, small_model(1))
        foreach(seed -> step!(optimizer, model, shard(optimizer, small_model(seed))), (10, 20))
        save_checkpoint(path, optimizer, model)
    end
    model = small_model(99)
    optimizer = Optimizer(model)
    load_checkpoint!(path, optimizer, model)
    step!(optimizer, model, small_model(30))
    @test model == stepped_model((10, 20, 30))
    @test MeshMuon.step_counts(optimizer) == [3, 3, 3]

    momentum = Dict("layers.2.weight" => zeros(Float32, 3, 7))
    owner = Optimizer([Param("layers.2.weight", (3, 7); caller_state=true)])
    load_checkpoint!(path, owner; momentum)
    @test close_to(momentum["layers.2.weight"], 0.05 * (0.95 * noise(12, 3, 7) + noise(22, 3, 7)))

    turned = Optimizer([Param("layers.2.weight", (7, 3))])
    @test is_error(thrown(() -> load_checkpoint!(path, turned)), :invalid_argument, "layers.2.weight")
    @test is_error(thrown(() -> load_checkpoint!(mktempdir(), optimizer)), :io, "no save has finished")
end
