# Errors, handles, and the two ways to call the library.

"""
    MuonError <: Exception

A failure that the library reported. `status` is a symbol such as `:invalid_argument`, `:mismatch`,
`:timeout`, `:io` or `:corrupt`, and `message` names the cause. In the message, dimensions count
from 0.
"""
struct MuonError <: Exception
    status::Symbol
    message::String
end

Base.showerror(io::IO, error::MuonError) = print(io, "MuonError($(error.status)): ", error.message)

# The message is the thread's, so nothing may yield between the call and this.
function check(status::Int32)::Nothing
    status == C.MUON_OK && return nothing
    message = unsafe_string(C.muon_last_error())
    name = chopprefix(unsafe_string(C.muon_status_name(status)), "MUON_ERROR_")
    throw(MuonError(Symbol(lowercase(name)), message))
end

"""
A library handle. `users` counts its owner and the calls in progress, and the last of them to leave
destroys it, so closing is safe at any time. Destroying never waits for a peer.
"""
mutable struct Handle
    const pointer::Ptr{Cvoid}
    const destroy::Function
    # What the library may use for as long as the handle lives.
    const roots::Vector{Any}
    @atomic users::Int
    @atomic open::Bool

    function Handle(pointer::Ptr, destroy::Function, roots::Vector{Any}=Any[])
        return finalizer(close, new(pointer, destroy, roots, 1, true))
    end
end

function Base.close(handle::Handle)::Nothing
    (@atomicswap handle.open = false) && release(handle)
    return nothing
end

function acquire(handle::Handle)::Nothing
    while true
        users = @atomic handle.users
        if users == 0 || !(@atomic handle.open) || handle.pointer == C_NULL
            throw(MuonError(:invalid_state, "the handle is closed, or comes from another process"))
        end
        (@atomicreplace handle.users users => users + 1).success && return nothing
    end
end

function release(handle::Handle)::Nothing
    (@atomic handle.users -= 1) == 0 && GC.@preserve handle handle.destroy(handle.pointer)
    return nothing
end

function Base.deepcopy_internal(::Handle, ::IdDict)
    throw(ArgumentError("a mesh or an optimizer cannot be copied; use a checkpoint"))
end

"Something with a `handle`. `close` releases it at once; otherwise the garbage collector does."
abstract type Resource end

handle_of(resource::Resource)::Handle = getfield(resource, :handle)
Base.close(resource::Resource)::Nothing = close(handle_of(resource))
Base.isopen(resource::Resource)::Bool = @atomic handle_of(resource).open

"Runs `body` while `things` cannot be collected, and the handles among them cannot be destroyed."
function borrow(body::Function, things::Vector{Any})
    held = Handle[]
    try
        for thing in things
            thing isa Resource || continue
            acquire(handle_of(thing))
            push!(held, handle_of(thing))
        end
        return GC.@preserve things body()
    finally
        foreach(release, held)
    end
end

"Calls `entry` on this thread. `roots` holds what the arguments point to."
function call(entry::Function, arguments...; roots::Vector{Any}=Any[])
    raw = Any[argument isa Resource ? handle_of(argument).pointer : argument for argument in arguments]
    return borrow(() -> check(entry(raw...)), append!(Any[arguments...], roots))
end

"As `call`, for a function that may wait. Other tasks run meanwhile."
function call_blocking(entry::Function, arguments...; roots::Vector{Any}=Any[])
    return on_worker(() -> call(entry, arguments...; roots))
end

"""
Calls the collective `entry(owner, describe(roots), rest...)`, and returns the roots. If `describe`
throws, the call is still made with `refusal(roots)`, a description that the library refuses: it
then tells the other ranks, who would otherwise wait for this one.
"""
function call_collective(describe::Function, refusal::Function, entry::Function, owner::Resource,
                         rest...)::Vector{Any}
    roots = Any[]
    description = try
        Ref(describe(roots))
    catch
        ignore_refusal(() -> call_blocking(entry, owner, Ref(refusal(roots)), rest...; roots))
        rethrow()
    end
    call_blocking(entry, owner, description, rest...; roots)
    return roots
end

function ignore_refusal(body::Function)::Nothing
    try
        body()
    catch error
        error isa MuonError || rethrow()
    end
    return nothing
end
