# A model is a tree of named tuples, tuples, vectors and dictionaries. Its leaves are the arrays of
# floating-point numbers, and each is named by its path: `layers.1.weight`.

"""
    DeviceArray(address, T, size; strides, owner)

Memory on a GPU that no Julia array describes. `strides` are column-major by default, and `owner`
is kept alive while the library uses the memory.
"""
struct DeviceArray{T,N}
    address::UInt
    size::Dims{N}
    strides::Dims{N}
    owner::Any
end

function DeviceArray(address, ::Type{T}, size::Dims{N};
                     strides::Dims{N}=Base.size_to_strides(1, size...), owner=nothing) where {T,N}
    return DeviceArray{T,N}(UInt(address), size, strides, owner)
end

Base.size(array::DeviceArray)::Dims = array.size
Base.ndims(array::DeviceArray)::Int = length(array.size)
Base.strides(array::DeviceArray)::Dims = array.strides
Base.eltype(::Type{<:DeviceArray{T}}) where {T} = T

const Leaf = Union{AbstractArray{<:AbstractFloat},DeviceArray}

child_name(parent::String, key)::String = isempty(parent) ? string(key) : string(parent, '.', key)

"Rebuilds `node` with `change(name, leaf)` for each leaf. Dictionaries go in the order of names."
function map_leaves(change::Function, node, name::String="")
    node isa Leaf && return change(isempty(name) ? "weight" : name, node)
    visit(key) = map_leaves(change, node[key], child_name(name, key))
    node isa NamedTuple && return NamedTuple{keys(node)}(Tuple(Any[visit(key) for key in keys(node)]))
    node isa Tuple && return Tuple(Any[visit(key) for key in keys(node)])
    node isa AbstractDict && return Dict(key => visit(key) for key in sort!([keys(node)...]; by=string))
    node isa AbstractVector && !(eltype(node) <: Number) && return map(visit, eachindex(node))
    return node
end

"The leaves in order, with their names. Another struct is refused if it hides one."
function leaves(node, name::String="",
                found::Vector{Pair{String,Any}}=Pair{String,Any}[])::Vector{Pair{String,Any}}
    if node isa Leaf
        push!(found, (isempty(name) ? "weight" : name) => node)
    elseif node isa Union{NamedTuple,Tuple,AbstractDict,AbstractVector}
        node isa AbstractVector{<:Number} && return found
        for key in (node isa AbstractDict ? sort!([keys(node)...]; by=string) : keys(node))
            leaves(node[key], child_name(name, key), found)
        end
    elseif hides_array(node)
        throw(ArgumentError("$(isempty(name) ? "the model" : name) is a $(nameof(typeof(node))); " *
                            "give its arrays in a NamedTuple, or use MuonRule with Optimisers.jl"))
    end
    return found
end

function hides_array(node, depth::Int=8)::Bool
    node isa Leaf && return true
    (depth == 0 || node isa Union{Function,Type,Module}) && return false
    return any(i -> isdefined(node, i) && hides_array(getfield(node, i), depth - 1), 1:nfields(node))
end
