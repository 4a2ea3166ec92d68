//! Rust's worker, on two ranks. `test_interop.py` gives the protocol.

use std::error::Error;
use std::ops::Range;
use std::path::Path;
use std::{env, fs, io, thread};

use meshmuon::{Group, Mesh, Optimizer, Param, ParamInfo, Placement, Tensors};

type Failure = Box<dyn Error + Send + Sync>;

/// This rank's rows of each parameter in a file.
fn read(path: &Path, params: &[ParamInfo]) -> io::Result<Vec<Vec<f32>>> {
    let bytes = fs::read(path)?;
    let value = |bytes: &[u8]| f32::from_ne_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
    let mut values = bytes.chunks_exact(4).map(value);
    let shard = |param: &ParamInfo| {
        let whole: Vec<f32> = values.by_ref().take(param.shape.iter().product()).collect();
        let first = param.boxes[0].origin[0] * whole.len() / param.shape[0];
        whole[first..first + param.local_elements].to_vec()
    };
    Ok(params.iter().map(shard).collect())
}

fn work(mesh: &Mesh, arguments: &[String], steps: Range<usize>) -> Result<Vec<Vec<f32>>, Failure> {
    let (inputs, output) = (Path::new(&arguments[0]), Path::new(&arguments[1]));
    let params = [
        Param::new("tall", [37, 11]),
        Param::new("wide", [6, 29]),
        Param::new("bias", [37]).group(1),
    ];
    let mut optimizer = Optimizer::builder()
        .mesh(mesh)
        .group(Group::muon().lr(0.05).weight_decay(0.1))
        .group(Group::adamw().lr(0.01))
        .params(params.map(|param| param.placements([Placement::Shard(0)])))
        .build()?;
    let mut weights = read(&inputs.join("weights"), optimizer.params())?;
    if let Some(checkpoint) = arguments.get(4) {
        optimizer.load_with_weights(checkpoint, Tensors::new().weights(&mut weights))?;
    }
    for step in steps {
        let grads = read(&inputs.join(format!("grads{step}")), optimizer.params())?;
        optimizer.step(Tensors::new().weights(&mut weights).grads(grads))?;
    }
    optimizer.save_with_weights(output.join("checkpoint"), Tensors::new().weights(&weights))?;
    mesh.shutdown()?;
    Ok(weights)
}

fn main() -> Result<(), Failure> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let steps = arguments[2].parse()?..arguments[3].parse()?;
    let meshes = Mesh::builder().axis("shard", 2).build_threads()?;
    let (first, second) = thread::scope(|scope| {
        let other = scope.spawn(|| work(&meshes[1], &arguments, steps.clone()));
        (work(&meshes[0], &arguments, steps.clone()), other.join())
    });
    let shards = first?
        .into_iter()
        .zip(second.map_err(|_| "rank 1 panicked")??);
    let values = shards.flat_map(|(top, bottom)| top.into_iter().chain(bottom));
    let bytes: Vec<u8> = values.flat_map(f32::to_ne_bytes).collect();
    Ok(fs::write(Path::new(&arguments[1]).join("weights"), bytes)?)
}
