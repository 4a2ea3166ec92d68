# Calls that wait for peers run on threads of their own, so Julia's threads stay free for other
# tasks, which may be those very peers. `@threadcall` would not do: it has four threads in all, and
# the library's error message belongs to the thread that made the call.

const WORKER_STACK_BYTES = 8 << 20

mutable struct Worker
    # Waiting on it keeps the thread out of Julia's scheduler.
    const semaphore::Ptr{Cvoid}
    job::Any
end

# Mirrors uv_thread_options_t.
struct ThreadOptions
    flags::Cuint
    stack_size::Csize_t
end

const IDLE_WORKERS = Base.Lockable(Worker[], Threads.SpinLock())

function serve(address::Ptr{Cvoid})::Nothing
    worker = unsafe_pointer_to_objref(address)::Worker
    while true
        @ccall gc_safe=true uv_sem_wait(worker.semaphore::Ptr{Cvoid})::Cvoid
        run_job(worker)
    end
end

# A function of its own, so that an idle worker keeps nothing of its last job alive.
@noinline function run_job(worker::Worker)::Nothing
    body, outcome = worker.job
    worker.job = nothing
    failure = try
        invokelatest(body)
        nothing
    catch error
        error
    end
    @lock IDLE_WORKERS push!(IDLE_WORKERS[], worker)
    put!(outcome, failure)
    return nothing
end

function start_worker()::Worker
    semaphore = Libc.malloc(128)  # More than a uv_sem_t.
    semaphore == C_NULL && throw(OutOfMemoryError())
    Base.uv_error("uv_sem_init", @ccall uv_sem_init(semaphore::Ptr{Cvoid}, 0::Cuint)::Cint)
    worker = Worker(semaphore, nothing)
    Base.preserve_handle(worker)
    entry = @cfunction(serve, Cvoid, (Ptr{Cvoid},))
    status = @ccall uv_thread_create_ex(
        Ref{UInt}()::Ptr{UInt}, ThreadOptions(1, WORKER_STACK_BYTES)::Ref{ThreadOptions},
        entry::Ptr{Cvoid}, pointer_from_objref(worker)::Ptr{Cvoid},
    )::Cint
    Base.uv_error("cannot start a thread", status)
    return worker
end

"""
Runs `body` on a worker while this task sleeps. If the task is interrupted, `body` still runs to
its end, and what it refers to stays alive until then.
"""
function on_worker(body::Function)::Nothing
    idle = @lock IDLE_WORKERS isempty(IDLE_WORKERS[]) ? nothing : pop!(IDLE_WORKERS[])
    worker = isnothing(idle) ? start_worker() : idle
    outcome = Channel{Any}(1)
    worker.job = (body, outcome)
    @ccall uv_sem_post(worker.semaphore::Ptr{Cvoid})::Cvoid
    failure = take!(outcome)
    isnothing(failure) || throw(failure)
    return nothing
end
