noise(seed, size...) = randn(Xoshiro(seed), Float32, size...)

"Five Jordan steps in Float64, straight from the definition."
function reference_orthogonal(matrix)
    x = Matrix{Float64}(matrix)
    x /= sqrt(sum(abs2, x))
    for _ in 1:5
        gram = x * permutedims(x)
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram * gram) * x
    end
    return x
end

"The weight after default Muon steps with these gradients."
function reference_muon(weight, gradients; lr=0.02, decay=0.0, mu=0.95)
    weight, momentum = Matrix{Float64}(weight), zeros(size(weight))
    scale = sqrt(max(1, size(weight, 1) / size(weight, 2)))
    for gradient in gradients
        momentum = mu * momentum + (1 - mu) * gradient
        direction = reference_orthogonal((1 - mu) * gradient + mu * momentum)
        weight = (1 - lr * decay) * weight - lr * scale * direction
    end
    return weight
end

close_to(actual, expected) = isapprox(actual, expected; rtol=1e-4)

"Each rank's result. Ranks are tasks on this thread."
function on_ranks(body, axes)
    meshes = thread_meshes(axes; timeout=120, num_threads=1)
    tasks = [@async(try
                 body(mesh)
             catch
                 abort(mesh)
                 rethrow()
             end) for mesh in meshes]
    waitall(tasks)
    return fetch.(tasks)
end

"What `body` throws, or `nothing`."
function thrown(body)
    try
        body()
        return nothing
    catch error
        return error
    end
end

is_error(error, status, part="") =
    error isa MuonError && error.status === status && occursin(part, error.message)

small_model(seed) = (layers=((weight=noise(seed, 7, 4), bias=noise(seed + 1, 7)),
                             (weight=noise(seed + 2, 3, 7), activation=tanh)),)

"A small model after steps with the gradients of these seeds, on one rank."
function stepped_model(seeds)
    model = small_model(1)
    optimizer = Optimizer(model)
    foreach(seed -> step!(optimizer, model, small_model(seed)), seeds)
    return model
end

by_rows(_, _) = (; placements=Shard(1))
