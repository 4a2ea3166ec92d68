"Two ranks' optimizers for one replicated matrix."
pair_of_ranks() = on_ranks(mesh -> Optimizer([Param("weight", (6, 4))]; mesh), (; dp=2))

@noinline function begin_and_forget(optimizer, weight)
    gradient = noise(2, 6, 4)
    begin_step!(optimizer, weight, gradient)
    return WeakRef(gradient)
end

@testset "a step that waits for a peer blocks neither tasks nor the collector" begin
    first, second = pair_of_ranks()
    weights = [noise(1, 6, 4), noise(1, 6, 4)]
    waiting = @async step!(first, weights[1], noise(2, 6, 4))
    yield()
    GC.gc()
    @test !istaskdone(waiting)
    step!(second, weights[2], noise(2, 6, 4))
    @test fetch(waiting).num_updated == 1
    @test weights[1] == weights[2] != noise(1, 6, 4)
end

@testset "a forgotten step keeps its arrays, and still finishes" begin
    first, second = pair_of_ranks()
    gradient = begin_and_forget(first, noise(1, 6, 4))
    GC.gc()
    @test gradient.value == noise(2, 6, 4)
    weight = noise(1, 6, 4)
    step!(second, weight, noise(2, 6, 4))
    @test close_to(weight, reference_muon(noise(1, 6, 4), [noise(2, 6, 4)]))
end

@testset "a finished step lets go of its arrays" begin
    weight = noise(1, 6, 4)
    optimizer = Optimizer(weight)
    gradient = begin_and_forget(optimizer, weight)
    foreach(wait, optimizer.pending)
    wait(begin_step!(optimizer, weight, noise(3, 6, 4)))
    GC.gc()
    GC.gc()
    @test isnothing(gradient.value)
end

@testset "abort ends a wait, even for an optimizer that was closed meanwhile" begin
    first, second = pair_of_ranks()
    waiting = @async thrown(() -> step!(first, noise(1, 6, 4), noise(2, 6, 4)))
    timedwait(() -> (@atomic first.handle.users) > 1, 60; pollint=0.01)
    close(first)
    abort(first.mesh)
    @test is_error(fetch(waiting), :aborted)
    close(second)
end

@testset "finalizers wait for no peer, in any order" begin
    first, second = pair_of_ranks()
    finalize(MeshMuon.handle_of(first.mesh))
    @test MeshMuon.info(first).num_ranks == 2
    finalize(first.handle)
    close(first)
    @test !isopen(first) && isopen(second)
    @test repr(first) == "Optimizer(closed)"
    @test is_error(thrown(() -> MeshMuon.info(first)), :invalid_state, "closed")
    @test_throws "cannot be copied" deepcopy(second)
end
