# Runs the Julia blocks of docs/julia.md in order, as a reader would.
const MANUAL = normpath(@__DIR__, "..", "..", "..", "docs", "julia.md")

function run_manual(; with_optimisers)
    blocks = [found[1] for found in eachmatch(r"```julia\n(.*?)```"s, read(MANUAL, String))]
    filter!(block -> with_optimisers || !occursin("using Optimisers", block), blocks)
    reader = Module()
    foreach(block -> include_string(reader, block), blocks)
    return Core.eval(reader, :stats)
end

@test run_manual(with_optimisers=isdefined(@__MODULE__, :Optimisers)).num_updated == 2 skip = !isfile(MANUAL)
