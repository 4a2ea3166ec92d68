# Julia's worker, on column-major arrays. test_interop.py gives the protocol.
using MeshMuon

function read_model(path)
    open(path) do file
        matrix(rows, columns) = permutedims(read!(file, Matrix{Float32}(undef, columns, rows)))
        (tall=matrix(37, 11), wide=matrix(6, 29), bias=read!(file, Vector{Float32}(undef, 37)))
    end
end

function main(inputs, output, first, stop, checkpoint=nothing)
    model = read_model(joinpath(inputs, "weights"))
    optimizer = Optimizer(model; muon=MuonGroup(lr=0.05, weight_decay=0.1), adamw=AdamWGroup(lr=0.01))
    isnothing(checkpoint) || load_checkpoint!(checkpoint, optimizer, model)
    for step in parse(Int, first):parse(Int, stop)-1
        step!(optimizer, model, read_model(joinpath(inputs, "grads$step")))
    end
    save_checkpoint(joinpath(output, "checkpoint"), optimizer, model)
    write(joinpath(output, "weights"), permutedims(model.tall), permutedims(model.wide), model.bias)
end

main(ARGS...)
