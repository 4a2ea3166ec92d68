# Julia functions that the library calls from its own threads. No exception may unwind into it.

function log_line(user::Ptr{Cvoid}, level::Int32, message::Ptr{Cchar})::Nothing
    log = unsafe_pointer_to_objref(user)[]
    try
        invokelatest(log, decode(LOG_LEVELS, level), unsafe_string(message))
    catch error
        @error "MeshMuon's log function failed" error maxlog = 1
    end
    return nothing
end

function load_messages(address::Ptr{C.muon_message}, count::Int32)::Vector{Pair{Int,Vector{UInt8}}}
    return map(load_array(address, count)) do message
        Int(message.peer) => unsafe_wrap(Array, Ptr{UInt8}(message.data), message.bytes)
    end
end

function run_exchange(user::Ptr{Cvoid}, address::Ptr{C.muon_exchange})::Int32
    exchange = unsafe_load(address)
    try
        invokelatest(unsafe_pointer_to_objref(user)[].exchange,
                     (tag=Int(exchange.tag), sends=load_messages(exchange.sends, exchange.num_sends),
                      receives=load_messages(exchange.receives, exchange.num_receives),
                      timeout=exchange.timeout_ms / 1000))
        return C.MUON_OK
    catch error
        text = sprint(showerror, error)
        @ccall snprintf(exchange.error::Ptr{Cchar}, exchange.error_capacity::Csize_t, "%s"::Cstring;
                        text::Ptr{UInt8})::Cint
        timed_out = error isa MuonError && error.status === :timeout
        return timed_out ? C.MUON_ERROR_TIMEOUT : C.MUON_ERROR_TRANSPORT
    end
end

function run_abort(user::Ptr{Cvoid})::Nothing
    try
        invokelatest(unsafe_pointer_to_objref(user)[].abort)
    catch error
        @error "MeshMuon's abort function failed" error maxlog = 1
    end
    return nothing
end

release_user(user::Ptr{Cvoid})::Nothing = Base.unpreserve_handle(unsafe_pointer_to_objref(user))

"A pointer to `value` that stays valid until `release_user`."
function retain(value)::Ptr{Cvoid}
    box = Ref{Any}(value)
    Base.preserve_handle(box)
    return pointer_from_objref(box)
end

function build_callbacks(exchange, abort, roots::Vector{Any})::C.muon_callbacks
    return build(C.muon_callbacks, roots;
                 user=retain((; exchange, abort)),
                 exchange=@cfunction(run_exchange, Int32, (Ptr{Cvoid}, Ptr{C.muon_exchange})),
                 abort=isnothing(abort) ? nothing : @cfunction(run_abort, Cvoid, (Ptr{Cvoid},)),
                 release=@cfunction(release_user, Cvoid, (Ptr{Cvoid},)))
end

# The library does not say when it has logged its last line, so the function is retained for good.
log_fields(::Nothing)::NamedTuple = (;)
log_fields(log)::NamedTuple =
    (log=@cfunction(log_line, Cvoid, (Ptr{Cvoid}, Int32, Ptr{Cchar})), log_user=retain(log))
