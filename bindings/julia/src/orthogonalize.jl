"""
    orthogonalize!(output, input = output; mesh, precision, stream, options...) -> output

Orthogonalises each matrix of `input`, whose size is `(rows, columns, batch...)`. `options` are the
Newton-Schulz options of [`MuonGroup`](@ref). A `mesh` gives the device, and keeps plans for later
calls.
"""
function orthogonalize!(output::Leaf, input::Leaf=output; mesh::Union{Nothing,Mesh}=nothing,
                        precision::Union{Nothing,Type}=nothing,
                        stream::Union{Nothing,Ptr,Integer}=nothing, options...)::Leaf
    ndims(input) >= 2 || throw(ArgumentError("an array of size $(size(input)) holds no matrix"))
    size(output) == size(input) ||
        throw(DimensionMismatch("the output's size is $(size(output)), not $(size(input))"))
    roots = Any[]
    device = isnothing(mesh) ? :cpu : mesh.device
    order = [ndims(input):-1:3; 1; 2]
    tensor(array) = (build_tensor(array, 1, C.MUON_ROLE_WEIGHT, device, roots, order),)
    description = build(C.muon_orthogonalize_desc, roots; precision=dtype_of(precision), stream,
                        input=tensor(readable(input)), output=tensor(output),
                        group=(build_group(MuonGroup(; options...), roots),))
    call_blocking(C.muon_orthogonalize, something(mesh, C_NULL), Ref(description); roots)
    return output
end

"""
    orthogonalize(input; options...)

As [`orthogonalize!`](@ref), into a new array. Wider types are computed and returned as `Float32`.
"""
function orthogonalize(input::AbstractArray{<:AbstractFloat}; options...)::AbstractArray
    usable = readable(input)
    return orthogonalize!(similar(usable), usable; options...)
end
