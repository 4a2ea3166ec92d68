//! Steps a sharded matrix over an rsmpi communicator, and checks the result against one rank's.
//!
//!     cargo build --example rsmpi --features rsmpi
//!     mpiexec -n 2 target/debug/examples/rsmpi

use std::error::Error;

use meshmuon::{Axis, Mesh, Optimizer, Param, Placement, Tensors};
use mpi::topology::{Color, Communicator};

const ROWS: usize = 10;
const COLUMNS: usize = 6;

/// This rank's rows after one step, and the index of their first element.
fn step(mesh: &Mesh) -> meshmuon::Result<(usize, Vec<f32>)> {
    let param = Param::new("weight", [ROWS, COLUMNS]).placements([Placement::Shard(0)]);
    let mut optimizer = Optimizer::builder().mesh(mesh).param(param).build()?;
    let info = &optimizer.params()[0];
    let first = info
        .boxes
        .first()
        .map_or(0, |held| held.origin[0] * COLUMNS);
    let indices = first..first + info.local_elements;
    let grad: Vec<f32> = indices
        .map(|index| ((index * index) as f32).sin())
        .collect();
    let mut shard = vec![0.0; grad.len()];
    optimizer.step(Tensors::new().weight(0, &mut shard).grad(0, &grad))?;
    Ok((first, shard))
}

fn main() -> Result<(), Box<dyn Error>> {
    let started = mpi::initialize_with_threading(mpi::Threading::Multiple);
    let (universe, _) = started.ok_or("MPI was started already")?;
    let world = universe.world();
    // Any communicator will do. This one numbers the ranks backwards.
    let reversed = world.split_by_color_with_key(Color::with_value(0), -world.rank());
    let reversed = reversed.ok_or("the split left this rank out")?;

    let mesh = Mesh::builder()
        .axes([Axis::inferred("shard")])
        .build_rsmpi(&reversed)?;
    assert_eq!(mesh.rank(), reversed.rank() as usize);
    let (first, shard) = step(&mesh)?;
    mesh.shutdown()?;

    let (_, whole) = step(&Mesh::builder().axis("shard", 1).build()?)?;
    assert!(whole.iter().all(|&value| value != 0.0));
    assert_eq!(shard, whole[first..first + shard.len()]);
    println!(
        "rank {} of {}: the same bits as one rank",
        mesh.rank(),
        mesh.size()
    );
    Ok(())
}
