# Trains a two-layer network with sharded weights. Each rank draws its own batches.
#
#   julia --project=bindings/julia examples/julia/train.jl                   (two ranks as tasks)
#   mpiexec -n 2 julia --project=bindings/julia examples/julia/train.jl mpi
using MeshMuon
using Random: Xoshiro

const INPUTS, HIDDEN, OUTPUTS, BATCH, STEPS = 10, 33, 4, 64, 60

dense(random::Xoshiro, out::Int, in::Int)::NamedTuple =
    (weight=randn(random, Float32, out, in) / Float32(sqrt(in)), bias=zeros(Float32, out))

network(random::Xoshiro)::NamedTuple =
    (hidden=dense(random, HIDDEN, INPUTS), output=dense(random, OUTPUTS, HIDDEN))

"The mean squared error, and its gradient by backpropagation."
function loss_and_gradient(model::NamedTuple, x::Matrix, y::Matrix)::Tuple{Float32,NamedTuple}
    hidden = tanh.(model.hidden.weight * x .+ model.hidden.bias)
    error = model.output.weight * hidden .+ model.output.bias - y
    d_output = error * (2.0f0 / length(error))
    d_hidden = (model.output.weight' * d_output) .* (1 .- hidden .^ 2)
    return sum(abs2, error) / length(error),
           (hidden=(weight=d_hidden * x', bias=vec(sum(d_hidden; dims=2))),
            output=(weight=d_output * hidden', bias=vec(sum(d_output; dims=2))))
end

function train(mesh::Mesh)::Nothing
    model = network(Xoshiro(1))  # The same on every rank.
    teacher = dense(Xoshiro(2), OUTPUTS, INPUTS).weight
    batches = Xoshiro(100 + mesh.rank)

    optimizer = Optimizer(model; mesh, muon=MuonGroup(lr=0.03)) do name, array
        (; placements=Shard(1))
    end
    shards = shard(optimizer, model)
    gradients = shard(optimizer, model)

    losses = map(1:STEPS) do step
        x = randn(batches, Float32, INPUTS, BATCH)
        unshard!(model, optimizer, shards)
        loss, full_gradients = loss_and_gradient(model, x, teacher * x)
        reduce_gradients!(gradients, optimizer, full_gradients)
        optimizer.groups.muon.lr = 0.03 * (1 - (step - 1) / STEPS)
        step!(optimizer, shards, gradients)
        loss
    end

    println("rank $(mesh.rank) of $(mesh.size): loss $(losses[1]) -> $(losses[end])")
    losses[end] < losses[1] / 10 || error("the loss did not fall")
    return shutdown(mesh)
end

if ARGS == ["mpi"]
    train(Mesh((; shard=-1); transport=:mpi))
else
    @sync for mesh in thread_meshes((; shard=2))
        Threads.@spawn train(mesh)
    end
end
