# Optimisers.jl shows a rule each array alone. `setup` sees the whole model, so it routes the arrays,
# and gives each leaf a rule that holds the answer.

"Takes the place of `use_muon` until `setup` has asked `route`."
struct ByPath <: Function
    route::Function
end

(::ByPath)(::AbstractArray) = throw(ArgumentError(
    "MuonRule's route needs the model's paths, so give Optimisers.setup the rule alone, among the first " *
    "four of an OptimiserChain, or either of those in a MixedPrecision"))

const InChain = Union{(OptimiserChain{<:Tuple{ntuple(_ -> Any, before)...,Rule,Vararg{Any}}}
                       for before in 0:3)...}
const HoldsRule = Union{Rule,InChain,MixedPrecision{<:Number,<:Union{Rule,InChain}}}

"One place of an array in a model."
struct Place
    path::String
    layer::Any
end

const Places = IdDict{AbstractArray,Vector{Place}}

"Every place of each trainable array. A tied one has several."
function find_places!(places::Places, @nospecialize(node), path::String, @nospecialize(layer))::Places
    if Optimisers.isnumeric(node)
        push!(get!(Vector{Place}, places, node), Place(isempty(path) ? "weight" : path, layer))
        return places
    end
    for (key, child) in pairs(Optimisers.trainable(node))
        node isa MeshMuon.Wrapper ? find_places!(places, child, path, layer) :
        find_places!(places, child, MeshMuon.child_name(path, key), node)
    end
    return places
end

function choose(route::Function, array::AbstractArray, places::Vector{Place})::Union{Symbol,MatrixView}
    choices = map(places) do (; path, layer)
        choice = route(path, array, layer)
        choice isa MatrixView || choice === :muon || choice === :adamw || throw(ArgumentError(
            "route gave $(repr(choice)) for $path, but must give :muon, :adamw or a MatrixView"))
        choice
    end
    return :adamw in choices ? :adamw : first(choices)
end

function default_route(path::String, array::AbstractArray, layer)::Symbol
    is_matrix = isnothing(layer) ? has_matrices(array) : !MeshMuon.is_elementwise(path, array, layer)
    return is_matrix ? :muon : :adamw
end

"`rule`, with `change(inner)` in place of each MuonRule in it."
map_rules(change::Function, rule::Rule) = change(rule)
map_rules(change::Function, chain::OptimiserChain) =
    OptimiserChain(map(inner -> map_rules(change, inner), chain.opts)...)
map_rules(change::Function, rule::MixedPrecision{T}) where {T} =
    MixedPrecision(T, map_rules(change, rule.rule))
map_rules(::Function, rule) = rule

function rule_for(rule::Rule, array::AbstractArray, places::Vector{Place}, misrouted::Vector{String})::Rule
    is_default = rule.use_muon === has_matrices
    is_default || rule.use_muon isa ByPath || return rule
    choice = choose(is_default ? default_route : rule.use_muon.route, array, places)
    if is_default && choice === :muon && choose(MeshMuon.route, array, places) === :adamw
        push!(misrouted, first(places).path)
    end
    # A view that the caller gave wins over one that was only guessed from the layer.
    is_guess = !is_default && rule.use_muon.route === MeshMuon.route && rule.view !== default_view
    view = choice isa MatrixView && !is_guess ? Returns(choice) : rule.view
    return Rule(rule.eta, rule.lambda, rule.mu, rule.adamw_ratio, rule.options, rule.adamw,
                Returns(choice !== :adamw), view)
end

"A rule whose state for an array is the finished leaf, so that Optimisers.jl does the walk and the ties."
struct Leaves <: Optimisers.AbstractRule
    leaf_for::Function
end

Optimisers.init(leaves::Leaves, x::AbstractArray) = leaves.leaf_for(x)

function Optimisers.setup(rule::HoldsRule, model)
    places, misrouted = find_places!(Places(), model, "", nothing), String[]
    function leaf_for(array::AbstractArray)::Optimisers.Leaf
        own = map_rules(inner -> rule_for(inner, array, places[array], misrouted), rule)
        state = MeshMuon.about(() -> Optimisers.init(own, array), first(places[array]).path)
        return Optimisers.Leaf(own, state)
    end
    tree = Optimisers.setup(Leaves(leaf_for), model)
    isempty(misrouted) || @warn(
        "MuonRule gives $(join(misrouted, ", ")) to Muon, though embeddings, output layers and single " *
        "rows or columns usually follow AdamW. `route = MeshMuon.route` sends them there; any `route` " *
        "ends this warning.")
    return Optimisers.fmap(leaf -> leaf.state, tree; exclude=node -> node isa Optimisers.Leaf)
end
