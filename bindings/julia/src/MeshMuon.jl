"""
The Muon optimizer for sharded models.

```julia
model = (hidden = (weight = randn(Float32, 8, 4), bias = zeros(Float32, 8)),)
optimizer = Optimizer(model; muon = MuonGroup(lr = 0.02))
step!(optimizer, model, gradients)
```

Dimensions and indices count from 1, in Julia's order. Ranks count from 0, as in MPI.
"""
module MeshMuon

using Libdl: Libdl
using LinearAlgebra: Adjoint, Transpose

# A later name is `public`, never exported, so that it cannot clash with another package's.
export MuonError, DeviceArray
export Mesh, thread_meshes, select_axes, flatten_axes, shutdown, abort
export Replicate, Shard, StridedShard, Owned, Flat, Box, MatrixView, Attention, Param
export MuonGroup, AdamWGroup, BucketConfig, Optimizer, extend!, buckets, shard
export step!, begin_step!, submit!, unshard!, begin_unshard!, reduce_gradients!, begin_reduce!
export save_checkpoint, load_checkpoint!, orthogonalize, orthogonalize!, MuonRule
public LibMuon, Placement, Group, Bucket, Step, StepStats, Request, library_info_json, library_version
public nccl_unique_id, set_num_threads!, set_workspace!, prepare_graph!, get_state, set_state!
public step_counts, set_step_counts!, info, param_info, matrix_info, rank_info, plan_json
public orthogonalize_workspace_bytes, algorithm_info, state_info, coefficients, route

include("library.jl")
include("LibMuon.jl")
import .LibMuon as C

# This layer only describes arrays to the library. Compiling it anew for each type of model would
# cost seconds, to save microseconds.
Base.Experimental.@compiler_options optimize=1 max_methods=1
@nospecialize

include("workers.jl")
include("calls.jl")
include("structs.jl")
include("callbacks.jl")
include("mesh.jl")
include("params.jl")
include("rules.jl")
include("groups.jl")
include("trees.jl")
include("routing.jl")
include("optimizer.jl")
include("plan.jl")
include("tensors.jl")
include("step.jl")
include("collectives.jl")
include("state.jl")
include("orthogonalize.jl")

"""
    MuonRule(eta = 0.02; lambda, mu, adamw_ratio = 0.05, adamw = (;), route, use_muon, view, options...)

An Optimisers.jl rule, for Flux and Lux. It needs `using Optimisers`, and takes `Array`s and `CuArray`s.

Matrices follow Muon with learning rate `eta`, weight decay `lambda`, momentum `mu`, and any other
`options` of [`MuonGroup`](@ref). Vectors, and arrays called `scale` or `bias`, follow AdamW at
`eta * adamw_ratio`, with the options of [`AdamWGroup`](@ref) in `adamw`. A `preset` or `algorithm`
among either chooses another rule, as in `MuonRule(preset = :normuon)`.

`route(path, array, layer)` chooses otherwise, by giving `:muon`, `:adamw` or a [`MatrixView`](@ref).
With `route = MeshMuon.route`, embeddings and output layers follow AdamW too; see [`route`](@ref).
`use_muon(array)` and `view(array)` choose from the array alone.

`Optimisers.adjust!` can change `eta`, `lambda`, `mu` and `adamw_ratio`. An array whose gradient is
not finite is left as it is.
"""
function MuonRule end

function __init__()::Nothing
    Base.Experimental.register_error_hint(MethodError) do io, error, _, _
        if error.f === MuonRule && isempty(methods(MuonRule))
            print(io, "\nMuonRule needs Optimisers.jl: run `using Optimisers` first.")
        end
    end
    return nothing
end

end
