//! Trains a two-layer network on two ranks, with its weights sharded as FSDP shards them.
//!
//!     cargo run --example train                       # ranks are threads
//!     mpiexec -n 2 target/debug/examples/train --mpi  # ranks are processes
//!
//! Each rank unshards the weights, computes gradients on its own samples, reduces them back to
//! shards, and steps. The program fails unless the loss falls.

use std::error::Error;
use std::{env, thread};

use meshmuon::{Axis, CollectiveOptions, Group, Mesh, Optimizer, Param, Placement, Role, Tensors};

type Failure = Box<dyn Error + Send + Sync>;

const INPUTS: usize = 8;
const HIDDEN: usize = 24;
const OUTPUTS: usize = 4;
const SAMPLES: usize = 32;
const STEPS: usize = 60;

/// Repeatable numbers in [-1, 1).
fn noise(seed: usize, count: usize) -> Vec<f32> {
    let mut state = seed as u64 + 1;
    let mut next = || {
        state = state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..count).map(|_| next()).collect()
}

fn multiply(matrix: &[f32], vector: &[f32]) -> Vec<f32> {
    let dot = |row: &[f32]| row.iter().zip(vector).map(|(w, x)| w * x).sum();
    matrix.chunks(vector.len()).map(dot).collect()
}

fn add_outer_product(matrix: &mut [f32], left: &[f32], right: &[f32]) {
    for (row, factor) in matrix.chunks_mut(right.len()).zip(left) {
        row.iter_mut()
            .zip(right)
            .for_each(|(sum, x)| *sum += factor * x);
    }
}

/// The mean squared error of `W2 tanh(W1 x)` against a linear teacher, and its gradients.
fn loss_and_grads(weights: &[Vec<f32>; 2], samples: &[f32]) -> (f32, [Vec<f32>; 2]) {
    let teacher = noise(99, OUTPUTS * INPUTS);
    let mut grads = weights.each_ref().map(|weight| vec![0.0; weight.len()]);
    let mut loss = 0.0;
    for input in samples.chunks(INPUTS) {
        let hidden: Vec<f32> = multiply(&weights[0], input)
            .into_iter()
            .map(f32::tanh)
            .collect();
        let pairs = multiply(&weights[1], &hidden)
            .into_iter()
            .zip(multiply(&teacher, input));
        let errors: Vec<f32> = pairs.map(|(output, target)| output - target).collect();
        loss += errors.iter().map(|error| error * error).sum::<f32>() / SAMPLES as f32;

        let at_output: Vec<f32> = errors
            .iter()
            .map(|error| 2.0 * error / SAMPLES as f32)
            .collect();
        let back = |unit: usize| {
            let column = weights[1].iter().skip(unit).step_by(HIDDEN);
            let sum: f32 = column
                .zip(&at_output)
                .map(|(weight, grad)| weight * grad)
                .sum();
            sum * (1.0 - hidden[unit] * hidden[unit])
        };
        let at_hidden: Vec<f32> = (0..HIDDEN).map(back).collect();
        add_outer_product(&mut grads[0], &at_hidden, input);
        add_outer_product(&mut grads[1], &at_output, &hidden);
    }
    (loss, grads)
}

fn train(mesh: &Mesh) -> Result<(), Failure> {
    let mut optimizer = Optimizer::builder()
        .mesh(mesh)
        .group(Group::muon().lr(0.03))
        .param(Param::new("first", [HIDDEN, INPUTS]).placements([Placement::Shard(0)]))
        .param(Param::new("second", [OUTPUTS, HIDDEN]).placements([Placement::Shard(0)]))
        .build()?;
    let buckets = optimizer.buckets()?;
    let options = CollectiveOptions::new();

    let mut shards = [0, 1].map(|param| {
        let elements = optimizer.params()[param].local_elements;
        let values = noise(2 * mesh.rank() + param, elements);
        values
            .into_iter()
            .map(|value| 0.3 * value)
            .collect::<Vec<f32>>()
    });
    let mut shard_grads = shards.clone();
    let mut weights = [vec![0.0; HIDDEN * INPUTS], vec![0.0; OUTPUTS * HIDDEN]];
    let samples = noise(1000 + mesh.rank(), SAMPLES * INPUTS);

    let mut losses = Vec::new();
    for _ in 0..STEPS {
        for bucket in &buckets {
            let tensors = Tensors::new()
                .weights(&shards)
                .each(Role::FullWeight, &mut weights);
            bucket.unshard(tensors, &options)?;
        }
        let (loss, grads) = loss_and_grads(&weights, &samples);
        losses.push(loss);
        for bucket in &buckets {
            let tensors = Tensors::new()
                .each(Role::FullGrad, &grads)
                .grads(&mut shard_grads);
            bucket.reduce(tensors, &options)?;
        }
        optimizer.step(Tensors::new().weights(&mut shards).grads(&shard_grads))?;
    }
    mesh.shutdown()?;

    let (first, last) = (losses[0], losses[STEPS - 1]);
    println!(
        "rank {} of {}: loss {first:.4} -> {last:.4}",
        mesh.rank(),
        mesh.size()
    );
    if last < 0.1 * first {
        Ok(())
    } else {
        Err("the loss did not fall".into())
    }
}

fn main() -> Result<(), Failure> {
    if env::args().any(|argument| argument == "--mpi") {
        return train(
            &Mesh::builder()
                .axes([Axis::inferred("shard")])
                .build_mpi_world()?,
        );
    }
    let meshes = Mesh::builder().axis("shard", 2).build_threads()?;
    thread::scope(|scope| {
        // A rank that fails drops its mesh, which tells the others.
        let ranks: Vec<_> = meshes
            .into_iter()
            .map(|mesh| scope.spawn(move || train(&mesh)))
            .collect();
        ranks
            .into_iter()
            .try_for_each(|rank| rank.join().map_err(|_| "a rank panicked")?)
    })
}
