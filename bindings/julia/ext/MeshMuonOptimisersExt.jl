module MeshMuonOptimisersExt

using MeshMuon
using MeshMuon: Group
using Optimisers: Optimisers

# The types are fixed because `adjust!` must get back the same type, whatever number it is given.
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

has_matrices(array::AbstractArray)::Bool = ndims(array) >= 2
default_view(::AbstractArray)::MatrixView = MatrixView()

const RENAMED = (lr=:eta, weight_decay=:lambda, momentum=:mu)

function MeshMuon.MuonRule(
    rate::Real=0.02; eta::Real=rate, lambda::Union{Nothing,Real}=nothing,
    mu::Union{Nothing,Real}=nothing, adamw_ratio::Real=0.05, adamw::NamedTuple=(;),
    use_muon::Function=has_matrices, view::Function=default_view, options...,
)::Rule
    eta < 0 && throw(DomainError(eta, "the learning rate cannot be negative"))
    for name in intersect(keys(options), keys(RENAMED))
        throw(ArgumentError("MuonRule's name for $name is $(RENAMED[name])"))
    end
    haskey(adamw, :lr) && throw(ArgumentError("AdamW's learning rate is eta * adamw_ratio"))
    AdamWGroup(; adamw...)  # Refuses an unknown option now, not at the first update.
    group = MuonGroup(; options...)
    return Rule(eta, something(lambda, group.weight_decay), something(mu, group.momentum),
                adamw_ratio, NamedTuple(options), adamw, use_muon, view)
end

Base.show(io::IO, rule::Rule) =
    print(io, "MuonRule(eta = $(rule.eta), lambda = $(rule.lambda), mu = $(rule.mu))")

# A rule's state is plain arrays, which Optimisers.jl copies and users serialise. The library's
# optimizers hold none of it, and so one serves all arrays of the same size and kind.
const PLANS = Base.Lockable(Dict{Any,Optimizer}())
const MAX_PLANS = 64
const MESH = Base.OncePerProcess{Mesh}(Mesh)

function with_plan(use::Function, size::Dims, algorithm::Symbol, view::MatrixView)
    key = (size, algorithm, view)
    @lock PLANS begin
        plans = PLANS[]
        length(plans) >= MAX_PLANS && !haskey(plans, key) && close(last(pop!(plans)))
        plan = get!(plans, key) do
            param = Param("weight", size; group=algorithm, view, caller_state=true)
            Optimizer([param]; mesh=MESH())
        end
        use(plan)
    end
end

function Optimisers.init(rule::Rule, x::AbstractArray)::NamedTuple
    eltype(x) <: AbstractFloat || throw(ArgumentError("MuonRule needs real arrays, not $(typeof(x))"))
    moment() = fill!(similar(x, Float32), 0)
    return (momentum=moment(), variance=rule.use_muon(x) ? nothing : moment(), steps=0)
end

function groups_of(rule::Rule)::@NamedTuple{muon::Group, adamw::Group}
    return (muon=MuonGroup(; rule.options..., lr=rule.eta, weight_decay=rule.lambda, momentum=rule.mu),
            adamw=AdamWGroup(; weight_decay=0, rule.adamw..., lr=rule.eta * rule.adamw_ratio))
end

function Optimisers.apply!(rule::Rule, state::NamedTuple, x::AbstractArray, dx)
    isempty(x) && return state, zero(x)
    algorithm = isnothing(state.variance) ? :muon : :adamw
    view = algorithm === :muon ? rule.view(x) : MatrixView()
    # An earlier rule of a chain may hand on a lazy broadcast.
    gradient = reshape(float(Broadcast.materialize(dx)), size(x))
    update = similar(x, Float32)
    steps = with_plan(size(x), algorithm, view) do plan
        plan.groups = groups_of(rule)
        MeshMuon.set_step_counts!(plan, [state.steps])
        step!(plan, MeshMuon.readable(x), gradient; updates=update, state.momentum, state.variance)
        only(MeshMuon.step_counts(plan))
    end
    update .= .-update
    return (; state.momentum, state.variance, steps), update
end

end
