const C = MeshMuon.LibMuon
include("../gen/generate.jl")

members() = [name => getglobal(C, name) for name in names(C; all=true)
             if startswith(lowercase(string(name)), "muon_")]

"Static assertions of what Julia believes, for a C compiler to check against the header."
function layout_assertions()
    c_types = Dict(Int32 => "int32_t", UInt32 => "uint32_t", Int64 => "int64_t", Float64 => "double")
    claims = String[]
    for (name, value) in members()
        value isa Integer && push!(claims, "$name == $value")
        value isa DataType && isstructtype(value) || continue
        push!(claims, "sizeof($name) == $(sizeof(value))")
        for (index, (field, type)) in enumerate(zip(fieldnames(value), fieldtypes(value)))
            member = "(($name*)0)->$field"
            push!(claims, "offsetof($name, $field) == $(fieldoffset(value, index))",
                  type <: Ptr ? "sizeof(&*$member) == $(sizeof(type))" :
                  "_Generic($member, $(c_types[type]): 1, default: 0)")
        end
    end
    return ["_Static_assert($claim, \"$claim\");" for claim in claims]
end

function compiles(lines)
    command = `$(get(ENV, "CC", "cc")) -std=c11 -w -fsyntax-only -include $(Generate.HEADER) -x c -`
    return success(pipeline(command; stdin=IOBuffer(join(lines, "\n")), stderr))
end

if isfile(Generate.HEADER)
    header = read(Generate.HEADER, String)

    @testset "the generated module is up to date (run gen/generate.jl)" begin
        is_current = Generate.generate(header) == read(Generate.OUTPUT, String)
        @test is_current
        @test_throws "cannot translate" Generate.generate("union u { int32_t a; };")
    end

    @testset "struct layouts and constants are C's" begin
        claims = layout_assertions()
        @test count(contains("assert(sizeof(muon_"), claims) == count(r"typedef struct \w+ \{", header)
        @test compiles(claims)
    end
else
    @test_skip "muon.h is only in the repository"
end

"Each `name` that the code refers to as `C.name`. Comments, docstrings and strings hold none."
function uses_in(code)
    code isa Expr && code.head !== :string || return Symbol[]
    code.head === :. && code.args[1] === :C && return Symbol[code.args[2].value]
    return mapreduce(uses_in, vcat, code.args; init=Symbol[])
end

@testset "a name in a comment or a string is not a use" begin
    source = raw"""
        "C.muon_a, $(C.muon_b)"
        used() = call(C.muon_c, "C.muon_d", :muon_e #= C.muon_f =#)  # C.muon_g
        """
    @test uses_in(Meta.parseall(source)) == [:muon_c]
end

@testset "the library has every function, and the package uses each" begin
    files = filter(!endswith("LibMuon.jl"), readdir(dirname(pathof(MeshMuon)); join=true))
    uses = mapreduce(file -> uses_in(Meta.parseall(read(file, String))), vcat, files)
    functions = [name for (name, value) in members() if value isa Function]
    @test all(name -> MeshMuon.library_symbol(name) != C_NULL, functions)
    # The package finds a struct's `_init` function from the struct.
    @test filter(name -> Symbol(chopsuffix(string(name), "_init")) ∉ uses, functions) == []
    @test startswith(MeshMuon.library_info_json(), "{")
end

@testset "a missing library is explained" begin
    withenv("MUON_LIBRARY" => joinpath(mktempdir(), "nothing.so")) do
        @test_throws ["set ENV[\"MUON_LIBRARY\"]", "nothing.so"] MeshMuon.open_library()
    end
    withenv("MUON_LIBRARY" => "libc.so.6") do
        @test_throws "is not libmuon" MeshMuon.open_library()
    end
end

@testset "a package inside an SDK finds that SDK's library" begin
    prefix = realpath(mktempdir())
    package = mkpath(joinpath(prefix, "share", "meshmuon", "julia", "MeshMuon"))
    withenv("MUON_LIBRARY" => nothing) do
        @test MeshMuon.library_path(package) == "libmuon.so.1"
        for folder in ("lib64", "lib")
            library = touch(joinpath(mkdir(joinpath(prefix, folder)), "libmuon.so.1"))
            @test MeshMuon.library_path(package) == library
        end
    end
    @test withenv(() -> MeshMuon.library_path(package), "MUON_LIBRARY" => "other.so") == "other.so"
end

# tests/interop/newer_library.c plays a later libmuon, which reports 99 for every enum.
haskey(ENV, "MUON_NEWER_LIBRARY") && @testset "values that the package does not know fail no step" begin
    usual_version, usual = MeshMuon.library_version(), MeshMuon.LIBRARY[]
    MeshMuon.LIBRARY[] = UInt(withenv(MeshMuon.open_library, "MUON_LIBRARY" => ENV["MUON_NEWER_LIBRARY"]))
    try
        @test MeshMuon.library_version().minor == usual_version.minor + 1
        weight = zeros(Float32, 4, 3)
        optimizer = Optimizer(weight)
        @test step!(optimizer, weight, noise(1, 4, 3)).outcomes == Dict("weight" => :unknown)
        @test close_to(weight, reference_muon(zeros(4, 3), [noise(1, 4, 3)]))
        @test MeshMuon.matrix_info(optimizer, 1).strategy === :unknown
        @test isnothing(MeshMuon.info(optimizer).precision)
        @test is_error(thrown(() -> MeshMuon.get_state(optimizer, "weight")), :unavailable, "newer")
        @test is_error(thrown(() -> abort(optimizer.mesh)), :newer)
    finally
        MeshMuon.LIBRARY[] = usual
    end
end

@testset "every public name has a docstring" begin
    @test Docs.undocumented_names(MeshMuon) == []
end
