# Which of a model's arrays are hidden matrices, from the names that Flux and Lux give them.

const ELEMENTWISE_NAMES = ("scale", "bias", "γ", "β")
const ELEMENTWISE_LAYERS = (:Scale, :LayerNorm, :RMSNorm)
const EMBEDDING_LAYERS = (:Embedding, :EmbeddingBag)
const CONVOLUTION_LAYERS = (:Conv, :CrossCor)
"The usual names of output layers, and of embeddings that don't say \"embed\"."
const OUTER_NAMES = ("classifier", "head", "lm_head", "output", "score", "wpe", "wte")

is_vector(array::AbstractArray)::Bool = count(>(1), size(array)) < 2

"Whether the array scales or shifts single activations, whatever its shape."
is_elementwise(path::AbstractString, array::AbstractArray, layer)::Bool =
    ndims(array) < 2 || last(split(path, '.')) in ELEMENTWISE_NAMES ||
    nameof(typeof(layer)) in ELEMENTWISE_LAYERS

"""
    route(path, array, layer) -> :muon, :adamw or a MatrixView

The usual choice for [`MuonRule`](@ref). `path` is such as `"blocks.2.query.weight"`, and `layer` is
the struct or named tuple that holds the array.

Norms, embeddings, output layers and arrays with only one side above 1 follow AdamW. Flux's embeddings
are known by their type. The rest go by their own layer's name: one that contains `embed`, or is
$(join(("`$name`" for name in OUTER_NAMES), ", ", " or ")). Flux's 1-D convolutions get their view.
"""
function route(path::AbstractString, array::AbstractArray, layer)::Union{Symbol,MatrixView}
    name = lowercase(last(split(chopsuffix(path, ".weight"), '.')))
    type = nameof(typeof(layer))
    is_outer = type in EMBEDDING_LAYERS || occursin("embed", name) || name in OUTER_NAMES
    (is_outer || is_vector(array) || is_elementwise(path, array, layer)) && return :adamw
    return type in CONVOLUTION_LAYERS && ndims(array) == 3 ? MatrixView(outputs=3) : :muon
end
