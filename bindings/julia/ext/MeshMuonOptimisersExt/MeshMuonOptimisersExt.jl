module MeshMuonOptimisersExt

using MeshMuon
using MeshMuon: Group, dense_like, readable, storage_of, with_device
using Optimisers: Optimisers, MixedPrecision, OptimiserChain

# The types are fixed because `adjust!` must get back the same type, whatever number it is given.
# Users serialise rules, so the fields and the names of the two default functions must stay.
struct Rule <: Optimisers.AbstractRule
    eta::Float64
    lambda::Float64
    mu::Float64
    adamw_ratio::Float64
    options::NamedTuple
    adamw::NamedTuple
    use_muon::Function
    view::Function
end

# The default for an array that has no name. Lux keeps a LayerNorm's scale as `(n, 1)`.
has_matrices(array::AbstractArray)::Bool =
    ndims(array) >= 2 && !(MeshMuon.is_vector(array) && last(size(array)) == 1)
default_view(::AbstractArray)::MatrixView = MatrixView()

include("setup.jl")

const RENAMED = (lr=:eta, weight_decay=:lambda, momentum=:mu)

function MeshMuon.MuonRule(
    rate::Real=0.02; eta::Real=rate, lambda::Union{Nothing,Real}=nothing,
    mu::Union{Nothing,Real}=nothing, adamw_ratio::Real=0.05, adamw::NamedTuple=(;),
    route::Union{Nothing,Function}=nothing, use_muon::Function=has_matrices,
    view::Function=default_view, options...,
)::Rule
    eta < 0 && throw(DomainError(eta, "the learning rate cannot be negative"))
    for name in intersect(keys(options), keys(RENAMED))
        throw(ArgumentError("MuonRule's name for $name is $(RENAMED[name])"))
    end
    haskey(adamw, :lr) && throw(ArgumentError("AdamW's learning rate is eta * adamw_ratio"))
    if !isnothing(route)
        use_muon === has_matrices || throw(ArgumentError("give MuonRule route or use_muon, not both"))
        use_muon = ByPath(route)
    end
    AdamWGroup(; adamw...)  # Refuses an unknown option now, not at the first update.
    group = MuonGroup(; options...)
    return Rule(eta, something(lambda, group.weight_decay), something(mu, group.momentum),
                adamw_ratio, NamedTuple(options), adamw, use_muon, view)
end

Base.show(io::IO, rule::Rule) =
    print(io, "MuonRule(eta = $(rule.eta), lambda = $(rule.lambda), mu = $(rule.mu))")

# A rule's state is plain arrays, which Optimisers.jl copies and users serialise. The library's
# optimizers hold none of it, and so one serves all arrays of the same size, device and options.
const PLANS = Base.Lockable(Dict{Any,Optimizer}())
const MAX_PLANS = 64
const MESHES = Dict{Union{Nothing,Int},Mesh}()  # By GPU, under the same lock.

"Runs `use(plan, stream)` on the device of `x`."
function with_plan(use::Function, rule::Rule, x::AbstractArray, group::Symbol)
    view = group === :muon ? rule.view(x) : MatrixView()
    groups = groups_of(rule)
    return with_device(storage_of(x)) do gpu, stream
        key = (size(x), gpu, group, view, rule.options, rule.adamw)
        @lock PLANS begin
            plans = PLANS[]
            length(plans) >= MAX_PLANS && !haskey(plans, key) && close(last(pop!(plans)))
            plan = get!(plans, key) do
                mesh = get!(() -> Mesh(device=isnothing(gpu) ? :cpu : :cuda, device_index=gpu), MESHES, gpu)
                Optimizer([Param("weight", size(x); group, view, caller_state=true)]; mesh, groups...)
            end
            plan.groups = groups
            use(plan, stream)
        end
    end
end

function Optimisers.init(rule::Rule, x::AbstractArray)::NamedTuple
    eltype(x) <: AbstractFloat || throw(ArgumentError("MuonRule needs real arrays, not $(typeof(x))"))
    group = rule.use_muon(x) ? :muon : :adamw
    states = MeshMuon.algorithm_info(groups_of(rule)[group].algorithm).states
    moments = map(enumerate(states)) do (index, state)
        size = state.layout === :like_weight || isempty(x) ? Base.size(x) :
               with_plan((plan, _) -> MeshMuon.state_info(plan, "weight")[index].size, rule, x, group)
        state.role => fill!(dense_like(x, Float32, size), 0)
    end
    return merge((momentum=nothing, variance=nothing, steps=0, group), moments)
end

# A state from version 1.0 does not name its group.
group_of(state::NamedTuple)::Symbol = get(state, :group, isnothing(state.variance) ? :muon : :adamw)

function groups_of(rule::Rule)::@NamedTuple{muon::Group, adamw::Group}
    return (muon=MuonGroup(; rule.options..., lr=rule.eta, weight_decay=rule.lambda, momentum=rule.mu),
            adamw=AdamWGroup(; weight_decay=0, rule.adamw..., lr=rule.eta * rule.adamw_ratio))
end

function Optimisers.apply!(rule::Rule, state::NamedTuple, x::AbstractArray, dx)
    isempty(x) && return state, zero(x)
    # This may be a thunk, or a lazy broadcast from an earlier rule of a chain.
    lazy = Broadcast.instantiate(Broadcast.broadcastable(dx))
    gradient = readable(size(lazy) == size(x) ? lazy : reshape(Broadcast.materialize(lazy), size(x)), x)
    update = dense_like(x, Float32, size(x))
    moments = Base.structdiff(state, NamedTuple{(:steps, :group)})
    steps = with_plan(rule, x, group_of(state)) do plan, stream
        MeshMuon.set_step_counts!(plan, [state.steps])
        step!(plan, readable(x), gradient; updates=update, stream, moments...)
        only(MeshMuon.step_counts(plan))
    end
    update .= .-update
    return merge(state, (; steps)), update
end

end
