"""
The hyperparameters of some parameters, made by [`MuonGroup`](@ref) or [`AdamWGroup`](@ref). Each
step reads the fields anew, so a schedule is `optimizer.groups.muon.lr = ...`.
"""
mutable struct Group
    const algorithm::Symbol
    lr::Float64
    weight_decay::Float64
    momentum::Float64
    beta2::Float64
    eps::Float64
    scale_factor::Float64
    qk_threshold::Float64
    safety_factor::Float64
    ns_steps::Int
    nesterov::Bool
    adaptive::Bool
    table::Union{Symbol,Vector{NTuple{3,Float64}}}
    momentum_form::Symbol
    norm::Symbol
    scale::Symbol
    decay::Symbol
    preconditioning::Symbol
    ns_form::Symbol
end

const PRESETS = Choices("preset", "MUON_PRESET_")
const GROUP_CHOICES = (
    algorithm=Choices("algorithm", "MUON_ALGORITHM_"),
    table=Choices("table", "MUON_TABLE_"),
    momentum_form=Choices("momentum_form", "MUON_MOMENTUM_"),
    norm=Choices("norm", "MUON_NORM_"),
    scale=Choices("scale", "MUON_SCALE_"),
    decay=Choices("decay", "MUON_DECAY_"),
    preconditioning=Choices("preconditioning", "MUON_PRECONDITION_"),
    ns_form=Choices("ns_form", "MUON_NS_FORM_"),
)

function preset_group(preset::Union{Nothing,Symbol}; options...)::Group
    raw = defaults(C.muon_group_desc)
    isnothing(preset) || call(C.muon_group_desc_init_preset, raw, sizeof(raw[]), encode(PRESETS, preset))
    fields = map(fieldnames(Group)) do name
        value = getfield(raw[], name)
        haskey(GROUP_CHOICES, name) ? decode(GROUP_CHOICES[name], value) : value
    end
    group = Group(fields...)
    for (name, value) in options
        setproperty!(group, name, value)
    end
    return group
end

function Base.setproperty!(group::Group, name::Symbol, value)
    options = fieldnames(Group)[2:end]
    name in options ||
        throw(ArgumentError("a group has no option $name; its options are $(join(options, ", "))"))
    if name === :table && !(value isa Symbol)
        all(row -> length(row) == 3, value) || throw(ArgumentError("a table's rows are (a, b, c)"))
        value = NTuple{3,Float64}[Tuple(row) for row in value]
    elseif haskey(GROUP_CHOICES, name)
        encode(GROUP_CHOICES[name], value)
    end
    return setfield!(group, name, convert(fieldtype(Group, name), value))
end

"""
    MuonGroup(; preset, options...)

Muon's hyperparameters: the library's defaults, or those of the `preset` `:torch`, `:optax`,
`:megatron` or `:motif`, changed by any of

- `lr`, `weight_decay`, `momentum`, `nesterov`, `eps`, `scale_factor`, `qk_threshold`
- `momentum_form`: `:ema`, `:sum` or `:bias_corrected`
- `norm`: `:max` or `:add`
- `scale`: `:shape`, `:long_side`, `:ratio` or `:none`
- `decay`: `:decoupled`, `:decoupled_scaled` or `:l2`
- `table`: `:jordan`, `:quintic`, `:polar_express`, `:deepseek_v4`, or rows `(a, b, c)`
- `ns_steps`, `safety_factor`, `adaptive`, and `ns_form`: `:auto` or `:standard`
- `preconditioning`: `:frobenius`, `:spectral`, `:aol` or `:schatten`
"""
MuonGroup(; preset::Union{Nothing,Symbol}=nothing, options...)::Group =
    preset_group(preset; options...)

"""
    AdamWGroup(; lr, betas, eps, weight_decay, nesterov, decay)

AdamW's hyperparameters, with PyTorch's defaults. `betas` sets the fields `momentum` and `beta2`.
"""
function AdamWGroup(; betas::Union{Nothing,Tuple{Real,Real}}=nothing, options...)::Group
    group = preset_group(:adamw; options...)
    isnothing(betas) || ((group.momentum, group.beta2) = betas)
    return group
end

# Shows the options that differ from the defaults.
function Base.show(io::IO, group::Group)
    constructor = group.algorithm === :muon ? MuonGroup : AdamWGroup
    usual = constructor()
    shown = [name for name in fieldnames(Group)
             if name === :lr || getfield(group, name) != getfield(usual, name)]
    print(io, nameof(constructor), "(",
          join(("$name = $(repr(getfield(group, name)))" for name in shown), ", "), ")")
end

function build_group(group::Group, roots::Vector{Any})::C.muon_group_desc
    fields = Pair{Symbol,Any}[]
    for name in fieldnames(Group)
        value = getfield(group, name)
        if value isa Vector
            push!(fields, :table => C.MUON_TABLE_CUSTOM, :num_coefficient_rows => length(value),
                  :coefficients => reinterpret(Float64, value))
        else
            push!(fields, name => value isa Symbol ? encode(GROUP_CHOICES[name], value) : value)
        end
    end
    return build(C.muon_group_desc, roots, fields)
end

build_groups(groups::NamedTuple, roots::Vector{Any})::Vector{C.muon_group_desc} =
    C.muon_group_desc[build_group(group, roots) for group in groups]
