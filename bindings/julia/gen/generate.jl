# Writes src/LibMuon.jl from muon.h:  julia bindings/julia/gen/generate.jl
#
# The header keeps to a small part of C, so a few patterns read all of it. A declaration that none
# of them matches is an error, never left out.
module Generate

const HEADER = normpath(@__DIR__, "..", "..", "..", "include", "muon.h")
const OUTPUT = normpath(@__DIR__, "..", "src", "LibMuon.jl")

const SCALARS = Dict(
    "void" => "Cvoid", "char" => "Cchar", "double" => "Float64", "size_t" => "Csize_t",
    "int32_t" => "Int32", "uint32_t" => "UInt32", "int64_t" => "Int64", "uint64_t" => "UInt64",
)

const PREAMBLE = """
# @generated from muon.h by gen/generate.jl. Do not edit.

\"\"\"
The C ABI as it stands in `muon.h`, which documents it. Every call lets the garbage collector run.
Structs gain fields in later versions, so fill one with its `_init` function, never by its constructor.
\"\"\"
module LibMuon

using ..MeshMuon: library_symbol
"""

function julia_type(c_type::AbstractString)::String
    base = strip(replace(c_type, r"\bconst\b|\*" => ""))
    startswith(base, "muon_") || haskey(SCALARS, base) || error("unknown C type: $c_type")
    depth = count('*', c_type)
    return "Ptr{"^depth * get(SCALARS, base, base) * "}"^depth
end

"Splits `const char* name` into its name and its Julia type."
function variable(declaration::AbstractString)::Pair{String,String}
    found = match(r"^\s*(.*[ *])(\w+)\s*$", declaration)
    isnothing(found) && error("cannot read the declaration: $declaration")
    return found[2] => julia_type(found[1])
end

function enum_text(body::AbstractString)::String
    members = split.(split(body, ','), '=')
    return join("const $(strip(name)) = Int32($(strip(value)))\n" for (name, value) in members)
end

function struct_text(name::AbstractString, body::AbstractString)::String
    fields = variable.(split(strip(body), ';'; keepempty=false))
    return "struct $name\n" * join("    $field::$type\n" for (field, type) in fields) * "end\n"
end

function function_text(result::AbstractString, name::AbstractString, list::AbstractString)::String
    arguments = list == "void" ? Pair{String,String}[] : variable.(split(list, ','))
    typed = join(("$argument::$type" for (argument, type) in arguments), ", ")
    return """
    function $name($(join(first.(arguments), ", ")))
        return @ccall gc_safe=true \$(library_symbol(:$name))($typed)::$(julia_type(result))
    end
    """
end

const TRANSLATIONS = (
    r"^enum \w+ \{(.*)\}$" => enum_text,
    r"^typedef struct (\w+) \{(.*)\} \1$" => struct_text,
    r"^typedef struct (\w+) \1$" => name -> "abstract type $name end\n",
    r"^typedef \w+ \(\*(\w+)\)\(.*\)$" => name -> "const $name = Ptr{Cvoid}\n",
    r"^typedef (\w+) (\w+)$" => (type, name) -> "const $name = $(julia_type(type))\n",
    r"^MUON_API (.*[ *])(\w+)\((.*)\)$" => function_text,
)

function translate(declaration::AbstractString)::String
    for (pattern, text) in TRANSLATIONS
        found = match(pattern, declaration)
        isnothing(found) || return text(found.captures...)
    end
    error("cannot translate the declaration: $declaration")
end

function generate(header::AbstractString)::String
    code = replace(header, r"/\*.*?\*/"s => "")
    macros = join("const $(found[1]) = Int32($(found[2]))\n"
                  for found in eachmatch(r"^#define (MUON_\w+) +(\d+)"m, code))
    code = replace(code, r"#ifdef __cplusplus.*?#endif"s => "")
    code = replace(replace(code, r"^#.*$"m => ""), r"\s+" => " ")
    declarations = [strip(found[1]) for found in eachmatch(r"((?:[^;{]++|\{[^}]*\})+);", code)]
    return join([PREAMBLE; macros; translate.(declarations); "end\n"], "\n")
end

if abspath(PROGRAM_FILE) == @__FILE__
    write(OUTPUT, generate(read(HEADER, String)))
end

end
